from django.db import models


class Product(models.Model):
    sku = models.CharField(primary_key=True, max_length=40)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()


class Shipment(models.Model):
    order = models.ForeignKey(Order, models.PROTECT, related_name="shipments")
