"""Makes one rendering of a form act once, where the Runtime has no key of its own to do that with.

Each rendering has a random key. It is stored with the run whose page had the form, so every server knows of it.
"""

import hashlib

from ..core import Problem, Site
from .fields import Typed


async def send_once(site: Site, run_id: str, form: Typed) -> None:
    """Refuse a form that has come before. One that is refused, for any reason, is shown again with a new key."""
    if not (key := form.get("key")):
        return
    digest = hashlib.blake2b(ascii((run_id, key)).encode(), digest_size=16).hexdigest()  # a key may be any text
    if not await site.internals.use_key(f"form {digest}", run_id):
        raise Problem(
            "invalid_input",
            "This form has been sent already, so nothing was done this time. If you mean it, send it again.",
        )
