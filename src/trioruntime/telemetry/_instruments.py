"""What the Prometheus and OpenTelemetry exporters share: descriptions and buckets."""

# The upper bounds of the duration histograms, in seconds. They cover everything from decoding one
# body to running a long job.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)

# The help text of each metric.
DESCRIPTIONS = {
    "events": "Messages, calls, requests or log lines that have been through a stage",
    "duration": "The time that one operation of a stage took",
    "shutdown": "The time from the start of a component's stop to its end",
}
