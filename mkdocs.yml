site_name: trioruntime
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - tutorial.md
  - lifecycle.md
  - health.md
  - components.md
  - sqs.md
  - handlers.md
  - priorities.md
  - bodies.md
  - dead-letters.md
  - addresses.md
  - publishing.md
  - large-payloads.md
  - http.md
  - databases.md
  - outbox.md
  - schedules.md
  - asyncio.md
  - cloudwatch.md
  - metrics.md
  - aws.md
  - testing.md
  - local.md
  - cli.md
  - deployment.md
  - troubleshooting.md
  - glossary.md
  - architecture.md
  - guarantees.md
  - benchmarks.md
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
