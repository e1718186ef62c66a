"""Gathers the inspector's pages."""

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from . import admin_pages, question_pages, run_pages, start_page, workspace_pages
from .rendering import STATIC

PAGE_ROUTERS = [module.router for module in (workspace_pages, start_page, run_pages, question_pages, admin_pages)]


def add_inspector(app: FastAPI) -> None:
    for router in PAGE_ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
