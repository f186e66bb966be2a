CREATE TABLE trioruntime_limits (
	name TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	number DOUBLE NOT NULL, 
	per DOUBLE, 
	burst INTEGER NOT NULL, 
	override DOUBLE, 
	paused BOOLEAN NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO trioruntime_limits (name, version, number, per, burst, override, paused) VALUES ('letter', 1, 1.0, NULL, 1, NULL, 0);
INSERT INTO trioruntime_limits (name, version, number, per, burst, override, paused) VALUES ('crm', 1, 5.0, 1.0, 1, 50.0, 1);
CREATE TABLE trioruntime_limit_keys (
	name TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	state TEXT NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	PRIMARY KEY (name, "key")
);
CREATE INDEX trioruntime_limit_keys_expiry ON trioruntime_limit_keys (expires_at);
INSERT INTO trioruntime_limit_keys (name, "key", state, expires_at) VALUES ('', 'arn:aws:sqs:us-east-1:000000000000:orders', '{"holders":{"8d117d3dd938455b84680f3943cd90d1":[1,1798700300.403]}}', 1798700300.403);
INSERT INTO trioruntime_limit_keys (name, "key", state, expires_at) VALUES ('crm', '', '{"level":1,"level_at":1798700273.444}', 1798700273.644);
INSERT INTO trioruntime_limit_keys (name, "key", state, expires_at) VALUES ('letter', 'a', '{"holders":{"8d117d3dd938455b84680f3943cd90d1":[1,1798700300.444]},"oldest":1798700273.444}', 1798700303.444);
CREATE TABLE trioruntime_limit_lines (
	name TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	queue TEXT NOT NULL, 
	since DOUBLE NOT NULL, 
	due_at DOUBLE NOT NULL, 
	PRIMARY KEY (name, "key", queue)
);
CREATE INDEX trioruntime_limit_lines_due ON trioruntime_limit_lines (queue, due_at);
INSERT INTO trioruntime_limit_lines (name, "key", queue, since, due_at) VALUES ('letter', 'a', 'arn:aws:sqs:us-east-1:000000000000:orders', 1798700273.444, 1798700300.444);
CREATE TABLE trioruntime_limit_messages (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	queue TEXT NOT NULL, 
	message_id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	message TEXT NOT NULL, 
	tries INTEGER NOT NULL, 
	parked_at DOUBLE NOT NULL, 
	since DOUBLE NOT NULL, 
	due_at DOUBLE, 
	lease TEXT
);
CREATE INDEX trioruntime_limit_messages_due ON trioruntime_limit_messages (queue, due_at) WHERE due_at IS NOT NULL;
CREATE UNIQUE INDEX trioruntime_limit_messages_id ON trioruntime_limit_messages (queue, message_id);
CREATE INDEX trioruntime_limit_messages_line ON trioruntime_limit_messages (queue, name, "key", since, id) WHERE due_at IS NULL;
INSERT INTO trioruntime_limit_messages (id, queue, message_id, name, "key", message, tries, parked_at, since, due_at, lease) VALUES (1, 'arn:aws:sqs:us-east-1:000000000000:orders', 'af4a9a11-a787-4b60-95ab-000000000004', 'letter', 'a', '{"MessageId":"af4a9a11-a787-4b60-95ab-000000000004","ReceiptHandle":"","Body":"a Grüße","Attributes":{"ApproximateReceiveCount":"1","SentTimestamp":"1798700273214"},"MessageAttributes":{"raw":{"DataType":"Binary","BinaryValue":"AP8="}}}', 0, 1798700273.444, 1798700273.444, NULL, NULL);
INSERT INTO trioruntime_limit_messages (id, queue, message_id, name, "key", message, tries, parked_at, since, due_at, lease) VALUES (2, 'arn:aws:sqs:us-east-1:000000000000:orders', 'af4a9a11-a787-4b60-95ab-000000000006', 'letter', 'a', '{"MessageId":"af4a9a11-a787-4b60-95ab-000000000006","ReceiptHandle":"","Body":"a2","Attributes":{"ApproximateReceiveCount":"1","SentTimestamp":"1798700273214"}}', 0, 1798700273.444, 1798700273.444, NULL, NULL);
