"""The tables of the outbox, the schedules and the inbox."""

from django.db import migrations

from .._schema import INBOX, OUTBOX, SCHEDULES, CreateTable


class Migration(migrations.Migration):
    initial = True
    operations = (
        CreateTable("OutboxRow", OUTBOX),
        CreateTable("ScheduleRow", SCHEDULES),
        CreateTable("InboxRow", INBOX),
    )
