"""The Django app. Django looks for it in a module of this name."""

from django.apps import AppConfig


class TrioruntimeConfig(AppConfig):
    name = "trioruntime.django"
    label = "trioruntime"
