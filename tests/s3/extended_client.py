"""Sends or receives one message with one of AWS's extended clients, which patch boto3 on import.

`python extended_client.py COMMAND TARGET BUCKET [legacy]` sends its input, or prints the body.
"""

import sys

import boto3

command, target, bucket, *legacy = sys.argv[1:]
if command == "publish":
    import sns_extended_client  # noqa: F401
else:
    import sqs_extended_client  # noqa: F401

client = boto3.client("sns" if command == "publish" else "sqs")
client.large_payload_support = bucket
client.use_legacy_attribute = bool(legacy)
if command == "receive":
    [message] = client.receive_message(QueueUrl=target, WaitTimeSeconds=10)["Messages"]
    sys.stdout.buffer.write(message["Body"].encode())
elif command == "send":
    client.send_message(QueueUrl=target, MessageBody=sys.stdin.buffer.read().decode())
else:
    client.publish(TopicArn=target, Message=sys.stdin.buffer.read().decode())
