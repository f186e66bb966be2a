"""A program that imports asyncio libraries first, as a service does, and uses each on a bridge.

Its argument is PostgreSQL's URL. It prints what each library gave, and what has been patched.
"""

import asyncio
import json
import sys

import aiofiles
import aiohttp
import asyncpg
import psycopg
import trio
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.urls import path
from sqlalchemy import text

from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import Database
from trioruntime.http import HttpServer

URL = sys.argv[1]


def plain_view(request):
    return HttpResponse(request.body.upper())


async def async_view(request):
    return await sync_to_async(plain_view)(request)


urlpatterns = [path("plain", plain_view), path("async", async_view)]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])


async def post(url):
    async with aiohttp.ClientSession() as session, session.post(url, data="tea") as response:
        return response.status, await response.text()


async def use_aiofiles():
    async with aiofiles.open(__file__) as file:
        return await file.read(12)


async def use_asgiref():
    return await sync_to_async(lambda: async_to_sync(asyncio.sleep)(0, "there and back"))()


async def use_asyncpg():
    async with asyncpg.create_pool(URL, min_size=1) as pool:
        return await pool.fetchval("SELECT 1")


async def use_psycopg():
    async with await psycopg.AsyncConnection.connect(URL) as connection:
        return await (await connection.execute("SELECT 2")).fetchone()


async def use_a_subprocess():
    process = await asyncio.create_subprocess_exec("sh", "-c", "exit 3")
    return await process.wait()


def functions_and_classes():
    modules = asyncio, asyncio.events, asyncio.tasks, psycopg.waiting
    return {(m.__name__, n): v for m in modules for n, v in vars(m).items() if callable(v)}


async def main():
    before = functions_and_classes()
    bridge, db = AsyncioBridge(), Database(URL.replace("://", "+psycopg://"))
    server = HttpServer(get_asgi_application(), host="127.0.0.1", port=0, bridge=bridge)
    found = {}
    async with App(bridge, db, server).running():
        for view in "plain", "async":
            found[f"{view} view"] = await bridge.run(post, f"http://127.0.0.1:{server.port}/{view}")
        for use in use_aiofiles, use_asgiref, use_asyncpg, use_psycopg, use_a_subprocess:
            found[use.__name__.removeprefix("use_")] = await bridge.run(use)
        async with db.transaction() as transaction:
            found["Database"] = (await transaction.execute(text("SELECT 4"))).scalar()
        after = functions_and_classes()
    found["patched"] = [name for name, value in before.items() if after[name] is not value]
    found["imported trio-asyncio"] = "trio_asyncio" in sys.modules
    print(json.dumps(found))


trio.run(main)
