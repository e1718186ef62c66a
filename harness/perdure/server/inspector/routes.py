"""Gathers the inspector's pages."""

from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from . import question_pages, run_pages, workspace_pages


def add_inspector(app: FastAPI) -> None:
    for module in (workspace_pages, run_pages, question_pages):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
