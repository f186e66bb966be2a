CREATE TABLE public.trioruntime_inbox (
    consumer text NOT NULL,
    key text NOT NULL,
    handled_at timestamp with time zone NOT NULL
);
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'plain', '2026-12-31 04:00:59.499218+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sender-1', '2026-12-31 04:00:59.508118+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sha256:7250b66610f8b7dbd6f5e5426d2143bcba6d826cedb4bea8a358695da78db023', '2026-12-31 04:00:59.520915+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'binary attribute', '2026-12-31 04:00:59.529415+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sns-1', '2026-12-31 04:00:59.534534+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sns with no id', '2026-12-31 04:00:59.537449+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sender-3', '2026-12-31 04:00:59.55171+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', '4', '2026-12-31 04:00:59.559935+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sns-4', '2026-12-31 04:00:59.562992+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'malformed sns', '2026-12-31 04:00:59.565159+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sender-5', '2026-12-31 04:00:59.571332+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'eventbridge', '2026-12-31 04:00:59.583514+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sns-7', '2026-12-31 04:00:59.586413+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'sender-6', '2026-12-31 04:00:59.593285+00');
INSERT INTO public.trioruntime_inbox (consumer, key, handled_at) VALUES ('orders', 'order 7', '2026-12-31 04:00:59.597579+00');
ALTER TABLE ONLY public.trioruntime_inbox
    ADD CONSTRAINT trioruntime_inbox_pkey PRIMARY KEY (consumer, key);
CREATE INDEX trioruntime_inbox_handled ON public.trioruntime_inbox USING btree (handled_at);
