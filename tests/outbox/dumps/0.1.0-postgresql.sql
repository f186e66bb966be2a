CREATE TABLE public.trioruntime_inbox (
    consumer text NOT NULL,
    key text NOT NULL,
    handled_at timestamp with time zone NOT NULL
);
CREATE TABLE public.trioruntime_outbox (
    id bigint NOT NULL,
    event_id uuid NOT NULL,
    destination text NOT NULL,
    group_id text,
    lane bigint,
    subject text,
    body text NOT NULL,
    attributes text NOT NULL,
    due_at timestamp with time zone,
    first_due_at timestamp with time zone,
    lease uuid,
    attempts integer DEFAULT 0 NOT NULL,
    last_error text,
    created_at timestamp with time zone NOT NULL
);
CREATE SEQUENCE public.trioruntime_outbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trioruntime_outbox_id_seq OWNED BY public.trioruntime_outbox.id;
CREATE TABLE public.trioruntime_outbox_schedules (
    name text NOT NULL,
    last_at timestamp with time zone NOT NULL
);
ALTER TABLE ONLY public.trioruntime_outbox ALTER COLUMN id SET DEFAULT nextval('public.trioruntime_outbox_id_seq'::regclass);
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('incoming', 'handled', '2026-12-29 03:22:16.149395+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (1, 'bb3e93b7-a8c0-4329-924e-16ff14185bee', 'ordered.fifo-publisher', 'blocked', 7734628536586117896, NULL, 'parked', '{}', NULL, '2026-12-29 03:22:16.260182+00', NULL, 1, 'AwsError: sqs SendMessageBatch failed for this entry with ''InvalidMessageContents''', '2026-12-29 03:22:16.260182+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (2, 'de0c3e4d-3f3d-4545-93c8-9cb5254eef41', 'plain-publisher', NULL, NULL, NULL, '{"text":"Grüße, ''quoted'' \\ ☃"}', '{}', '2026-12-29 03:22:18.22405+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224051+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (3, '567ae419-f1f1-4281-bd04-a66c89c81249', 'plain-publisher', NULL, NULL, NULL, 'attributes', '{"s":{"DataType":"String","StringValue":"t"},"n":{"DataType":"Number","StringValue":"7"},"b":{"DataType":"Binary","BinaryValue":"AP8="}}', '2026-12-29 03:22:18.224203+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224203+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (4, '7b61ddfb-239c-4c9a-a273-56f63c700a72', 'plain-publisher', NULL, NULL, NULL, 'delay has ended', '{}', '2026-12-29 03:22:19.224241+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224241+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (5, 'dd00aee6-9c03-46ec-90e0-384a50711895', 'plain-publisher', NULL, NULL, NULL, 'delayed', '{}', '2999-01-01 00:00:00+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224272+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (6, 'ef294ea8-a29d-46a7-9ec8-ad028b8ea86e', 'ordered.fifo-publisher', 'blocked', 7734628536586117896, NULL, 'behind the parked row', '{}', '2026-12-29 03:22:18.224363+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224364+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (7, '320fe2b3-9f87-4daa-a6da-8436d4242e67', 'ordered.fifo-publisher', 'a', 7769596560175415240, NULL, 'first', '{}', '2026-12-29 03:22:18.224397+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224397+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (8, '6db76486-565c-4f8e-b774-d822262a2a41', 'ordered.fifo-publisher', 'a', 7769596560175415240, NULL, 'second', '{}', '2026-12-29 03:22:18.224425+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224425+00');
INSERT INTO public.trioruntime_outbox (id, event_id, destination, group_id, lane, subject, body, attributes, due_at, first_due_at, lease, attempts, last_error, created_at) VALUES (9, '30ce2631-4f6e-422c-9b4d-33a4557ef65d', 'topic-publisher', NULL, NULL, 'A subject', 'to a topic', '{}', '2026-12-29 03:22:18.224454+00', NULL, NULL, 0, NULL, '2026-12-29 03:22:18.224454+00');
INSERT INTO public.trioruntime_outbox_schedules (name, last_at) VALUES ('yearly', '2020-01-01 00:00:00+00');
SELECT pg_catalog.setval('public.trioruntime_outbox_id_seq', 9, true);
ALTER TABLE ONLY public.trioruntime_inbox
    ADD CONSTRAINT trioruntime_inbox_pkey PRIMARY KEY (consumer, key);
ALTER TABLE ONLY public.trioruntime_outbox
    ADD CONSTRAINT trioruntime_outbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.trioruntime_outbox_schedules
    ADD CONSTRAINT trioruntime_outbox_schedules_pkey PRIMARY KEY (name);
CREATE INDEX trioruntime_inbox_handled ON public.trioruntime_inbox USING btree (handled_at);
CREATE INDEX trioruntime_outbox_due ON public.trioruntime_outbox USING btree (destination, due_at, id) WHERE (lane IS NULL);
CREATE INDEX trioruntime_outbox_lanes ON public.trioruntime_outbox USING btree (destination, lane, id) WHERE (lane IS NOT NULL);
CREATE INDEX trioruntime_outbox_parked ON public.trioruntime_outbox USING btree (id) WHERE (due_at IS NULL);
CREATE INDEX trioruntime_outbox_retry ON public.trioruntime_outbox USING btree (destination, first_due_at) WHERE ((last_error IS NOT NULL) AND (due_at IS NOT NULL));
