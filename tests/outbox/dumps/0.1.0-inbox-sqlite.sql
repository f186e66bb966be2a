BEGIN TRANSACTION;
CREATE TABLE trioruntime_inbox (
	consumer TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	handled_at BIGINT NOT NULL, 
	PRIMARY KEY (consumer, "key")
);
INSERT INTO "trioruntime_inbox" VALUES('orders','plain',1798689656181);
INSERT INTO "trioruntime_inbox" VALUES('orders','sender-1',1798689656211);
INSERT INTO "trioruntime_inbox" VALUES('orders','sha256:7250b66610f8b7dbd6f5e5426d2143bcba6d826cedb4bea8a358695da78db023',1798689656235);
INSERT INTO "trioruntime_inbox" VALUES('orders','binary attribute',1798689656259);
INSERT INTO "trioruntime_inbox" VALUES('orders','sns-1',1798689656284);
INSERT INTO "trioruntime_inbox" VALUES('orders','sns with no id',1798689656339);
INSERT INTO "trioruntime_inbox" VALUES('orders','sender-3',1798689656367);
INSERT INTO "trioruntime_inbox" VALUES('orders','4',1798689656413);
INSERT INTO "trioruntime_inbox" VALUES('orders','sns-4',1798689656452);
INSERT INTO "trioruntime_inbox" VALUES('orders','malformed sns',1798689656491);
INSERT INTO "trioruntime_inbox" VALUES('orders','sender-5',1798689656528);
INSERT INTO "trioruntime_inbox" VALUES('orders','eventbridge',1798689656557);
INSERT INTO "trioruntime_inbox" VALUES('orders','sns-7',1798689656579);
INSERT INTO "trioruntime_inbox" VALUES('orders','sender-6',1798689656615);
INSERT INTO "trioruntime_inbox" VALUES('orders','order 7',1798689656636);
CREATE INDEX trioruntime_inbox_handled ON trioruntime_inbox (handled_at);
COMMIT;
