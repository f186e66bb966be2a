from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from shop.service import outbox, shipments


def order(request, name):
    with transaction.atomic():
        outbox.add(connection, shipments, name)
        transaction.set_rollback(name == "undone")
    return HttpResponse()


urlpatterns = [path("<name>", order)]
