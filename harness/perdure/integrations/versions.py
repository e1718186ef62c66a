"""Checks that a framework is installed, in a version that its adapter was written for."""

import re
from importlib.metadata import PackageNotFoundError, version

from perdure_checkpoint.errors import MissingExtra

# By extra: the distribution, its first supported version, and the first that is not. pyproject.toml has the same.
SUPPORTED = {
    "pydantic-ai": ("pydantic-ai-slim", "2.85", "3"),
    "openai-agents": ("openai-agents", "0.30", "1"),
    "langchain": ("langchain", "1.7", "2"),
    "langgraph": ("langgraph", "1.3", "2"),
}


def require(extra: str) -> None:
    distribution, first, beyond = SUPPORTED[extra]
    feature = f"perdure.integrations.{extra.replace('-', '_')}"
    try:
        installed = version(distribution)
    except PackageNotFoundError as error:
        raise MissingExtra(feature, extra) from error
    if not _numbers(first) <= _numbers(installed) < _numbers(beyond):
        raise MissingExtra(f"{feature} works with {distribution}>={first},<{beyond}, and not {installed}. So it", extra)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]
