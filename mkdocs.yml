site_name: trioruntime
theme: readthedocs
nav:
  - Start:
      - index.md
      - choosing.md
      - tutorial.md
      - lifecycle.md
      - components.md
      - asyncio.md
      - django.md
      - celery.md
  - Consume:
      - sqs.md
      - handlers.md
      - bodies.md
      - dead-letters.md
      - priorities.md
      - limits.md
      - addresses.md
  - Publish:
      - publishing.md
      - large-payloads.md
  - Data:
      - databases.md
      - outbox.md
      - schedules.md
  - HTTP:
      - http.md
      - health.md
  - Operate:
      - deployment.md
      - permissions.md
      - aws.md
      - metrics.md
      - cloudwatch.md
      - troubleshooting.md
      - cli.md
  - Test:
      - testing.md
      - local.md
  - Reference:
      - glossary.md
      - guarantees.md
      - benchmarks.md
      - architecture.md
      - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
