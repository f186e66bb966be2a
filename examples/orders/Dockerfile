# From the repository's root: docker build -f examples/orders/Dockerfile -t orders .
FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /tmp/trioruntime/
COPY src /tmp/trioruntime/src
RUN pip install --no-cache-dir "/tmp/trioruntime[http,postgres,prometheus,sqlite]" fastapi

WORKDIR /app
COPY examples/orders/*.py orders/
USER 65534
ENV HTTP_HOST=0.0.0.0 PYTHONUNBUFFERED=1
EXPOSE 8000 8080

# The service stops within a grace period of 30 s. Docker's own default is 10 s, so run the image
# with --stop-timeout 30.
# The list form runs no shell, so SIGTERM reaches the service.
CMD ["trioruntime", "run", "orders.service:create_app"]
