from django import forms
from django.db import connection, transaction
from django.db.models import F
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_GET, require_POST

from .events import OrderPlaced, create_outbox
from .models import Order, Product

_, orders, outbox = create_outbox()


class OrderForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects)
    quantity = forms.IntegerField(min_value=1, max_value=1000)


@require_POST
@transaction.atomic
def place_order(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = Order.objects.create(**form.cleaned_data)
    outbox.add(connection, orders, OrderPlaced(order.pk))
    in_stock = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
    if not in_stock.update(stock=F("stock") - order.quantity):
        # This takes back the message together with the order.
        transaction.set_rollback(True)
        return JsonResponse({"quantity": ["There are not so many in stock."]}, status=409)
    return JsonResponse({"id": order.pk}, status=202)


@require_GET
def show_order(request: HttpRequest, order_id: int) -> JsonResponse:
    order = get_object_or_404(Order, pk=order_id)
    return JsonResponse({"id": order.pk, "shipments": order.shipments.count()})
