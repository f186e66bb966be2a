BEGIN TRANSACTION;
CREATE TABLE trioruntime_inbox (
	consumer TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	handled_at BIGINT NOT NULL, 
	PRIMARY KEY (consumer, "key")
);
INSERT INTO "trioruntime_inbox" VALUES('incoming','handled',1798514531418);
CREATE TABLE trioruntime_outbox (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	event_id CHAR(32) NOT NULL, 
	destination TEXT NOT NULL, 
	group_id TEXT, 
	lane BIGINT, 
	subject TEXT, 
	body TEXT NOT NULL, 
	attributes TEXT NOT NULL, 
	due_at BIGINT, 
	first_due_at BIGINT, 
	lease CHAR(32), 
	attempts INTEGER DEFAULT 0 NOT NULL, 
	last_error TEXT, 
	created_at BIGINT NOT NULL
);
INSERT INTO "trioruntime_outbox" VALUES(1,'8e0c8708fba7495593ebd84e1cdddd4d','ordered.fifo-publisher','blocked',7734628536586117896,NULL,'parked','{}',NULL,1798514531476,NULL,1,'AwsError: sqs SendMessageBatch failed for this entry with ''InvalidMessageContents''',1798514531476);
INSERT INTO "trioruntime_outbox" VALUES(2,'9a6771dd1b9542ea9a69c6d49cac13de','plain-publisher',NULL,NULL,NULL,'{"text":"Grüße, ''quoted'' \\ ☃"}','{}',1798514533452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(3,'f8eecc3c15214092a87f40e447fe6437','plain-publisher',NULL,NULL,NULL,'attributes','{"s":{"DataType":"String","StringValue":"t"},"n":{"DataType":"Number","StringValue":"7"},"b":{"DataType":"Binary","BinaryValue":"AP8="}}',1798514533452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(4,'32376f9ed16c44e59dbe625f7c8eb10b','plain-publisher',NULL,NULL,NULL,'delay has ended','{}',1798514534452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(5,'8ff50d358be2450599fdde9d0c65611d','plain-publisher',NULL,NULL,NULL,'delayed','{}',32472144000000,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(6,'14b0a9ffd63e47a2a4fc4f9c98bb1d81','ordered.fifo-publisher','blocked',7734628536586117896,NULL,'behind the parked row','{}',1798514533452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(7,'1ed4c1e78d3243e696bd50eff1cdd2b6','ordered.fifo-publisher','a',7769596560175415240,NULL,'first','{}',1798514533452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(8,'1507220651484ac5a498693e6c5ff9a2','ordered.fifo-publisher','a',7769596560175415240,NULL,'second','{}',1798514533452,NULL,NULL,0,NULL,1798514533452);
INSERT INTO "trioruntime_outbox" VALUES(9,'edaaf97fa4d74e47a39742647de135db','topic-publisher',NULL,NULL,'A subject','to a topic','{}',1798514533452,NULL,NULL,0,NULL,1798514533452);
CREATE TABLE trioruntime_outbox_schedules (
	name TEXT NOT NULL, 
	last_at BIGINT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "trioruntime_outbox_schedules" VALUES('yearly',1577836800000);
CREATE INDEX trioruntime_outbox_parked ON trioruntime_outbox (id) WHERE due_at IS NULL;
CREATE INDEX trioruntime_outbox_lanes ON trioruntime_outbox (destination, lane, id) WHERE lane IS NOT NULL;
CREATE INDEX trioruntime_outbox_due ON trioruntime_outbox (destination, due_at, id) WHERE lane IS NULL;
CREATE INDEX trioruntime_outbox_retry ON trioruntime_outbox (destination, first_due_at) WHERE last_error IS NOT NULL AND due_at IS NOT NULL;
CREATE INDEX trioruntime_inbox_handled ON trioruntime_inbox (handled_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('trioruntime_outbox',9);
COMMIT;
