"""The tables of the limits that replicas share."""

from django.db import migrations

from .._schema import LIMITS, CreateTable


class Migration(migrations.Migration):
    dependencies = (("trioruntime", "0001_initial"),)
    operations = (
        CreateTable("LimitRow", LIMITS.limits),
        CreateTable("LimitKeyRow", LIMITS.keys),
        CreateTable("LimitLineRow", LIMITS.lines),
        CreateTable("LimitMessageRow", LIMITS.messages),
    )
