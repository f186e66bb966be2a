from django.db import migrations, models


def stock_the_shop(apps, schema_editor):
    apps.get_model("shop", "Product").objects.create(sku="tea", stock=100)


def id_field():
    return models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Product",
            [
                ("sku", models.CharField(primary_key=True, max_length=40, serialize=False)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                ("id", id_field()),
                ("product", models.ForeignKey("shop.Product", models.PROTECT)),
                ("quantity", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Shipment",
            [
                ("id", id_field()),
                (
                    "order",
                    models.ForeignKey("shop.Order", models.PROTECT, related_name="shipments"),
                ),
            ],
        ),
        migrations.RunPython(stock_the_shop, migrations.RunPython.noop),
    )
