"""One SQS consumer per module, each a program that takes a `Workload` as its argument.

A contender starts up, calls `meter.ready()` and consumes until the harness ends it.
"""
