// Keeps a page current, and answers questions in place. Every page also works without it.

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const isEdited = (field) => field.options
  ? field.selectedIndex !== Math.max(0, [...field.options].findIndex((option) => option.defaultSelected))
  : field.type === "checkbox" ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
const isInUse = (form) => form.closest(".popup[open]") || form.contains(document.activeElement)
  || [...form.querySelectorAll("input, select, textarea")].some(isEdited);

// Makes `old` look like `fresh` by changing as little as it can, so that focus, selection and scrolling stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.id === "questions") return mergeQuestions(old, fresh);
  if (old.isEqualNode(fresh) || (old.matches("form") && isInUse(old))) return; // it belongs to whoever is filling it in
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.nodeName === "FORM" ? node.getAttribute("action") : ""}`;
  const spare = new Map();
  for (const node of [...old.childNodes].reverse()) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.pop(), node]);
  for (const node of [...spare.values()].flat()) if (!node.matches?.(".popup[open]")) node.remove(); // it is being filled in
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    // Moving an element would take the focus from it, so those around it move instead.
    if (kept === next || kept?.contains(document.activeElement)) {
      for (let passed; next && next !== kept; next = passed) {
        passed = next.nextSibling;
        next.remove();
      }
      next = kept.nextSibling;
    } else {
      old.insertBefore(kept ?? node, next);
    }
  }
}

// Cards keep their places, so that no button moves under a finger: new ones go last, and closed ones say so.
function mergeQuestions(list, fresh) {
  const open = new Map([...fresh.children].map((card) => [card.id, card]));
  for (const card of list.children) {
    const current = open.get(card.id);
    open.delete(card.id);
    if (card.querySelector("[aria-busy]")) continue;
    if (current) morph(card.querySelector("time"), current.querySelector("time"));
    if (card.matches(".closed") === Boolean(current?.matches(":not(.closed)"))) checkOn(card);
  }
  list.append(...open.values());
}

// The list may be older than an answer, or a page of it may have moved on, so the question's own page decides.
async function checkOn(card) {
  const wasClosed = card.matches(".closed");
  const html = await fetch(card.dataset.question).then((response) => response.text()).catch(() => "");
  const current = parse(html).getElementById(card.id);
  if (current?.matches(".closed")) settle(card, current);
  else if (current && wasClosed) card.replaceWith(current); // the node's own validators rejected the answer
}

function settle(card, closed) {
  if (card.matches(".closed") || card.querySelector("[aria-busy]")) return; // the reply to an answer says more
  const verdict = closed.querySelector(".verdict");
  const hadFocus = card.querySelector(".verdict").contains(document.activeElement);
  card.classList.add("closed");
  card.querySelector(".verdict").replaceWith(verdict);
  card.querySelector(".complaint")?.replaceChildren();
  for (const field of card.querySelectorAll("input, textarea")) field.readOnly = true;
  for (const control of card.querySelectorAll("select, button, [type=checkbox]")) control.disabled = true;
  if (hadFocus) verdict.focus({ preventScroll: true });
}

// The server has drawn the form again as it was typed, with its errors or with another row in a list.
function redraw(form, fresh) {
  form.replaceWith(fresh);
  fresh.querySelector("[autofocus], [aria-invalid]")?.focus();
}

async function answer(card, form, button) {
  if (card.matches(".closed") || form.ariaBusy) return;
  const complaint = card.querySelector(".complaint");
  const body = new URLSearchParams(new FormData(form, button));
  form.ariaBusy = "true";
  try {
    const response = await fetch(card.dataset.question, { method: "POST", body });
    const page = parse(await response.text());
    const current = page.getElementById(card.id);
    form.ariaBusy = null;
    if (current?.matches(".closed")) settle(card, current);
    else if (current?.querySelector("form")) redraw(form, current.querySelector("form"));
    else complaint.textContent = page.querySelector(".empty p")?.textContent
      ?? "The server refused this. Reload the page, and sign in if it asks.";
    for (const name of document.querySelectorAll('.question [name="by"]')) name.value ||= body.get("by") ?? "";
  } catch {
    form.ariaBusy = null;
    complaint.textContent = "The server did not reply. Try again: a question takes only one answer.";
  }
}

async function keepCurrent() {
  const address = location.pathname + location.search;
  let version = "";
  let took = 0;
  while (main.dataset.live) {
    await pause(Math.max(Number(main.dataset.live), 3 * took)); // a heavy page asks less often
    if (document.hidden) continue;
    const began = performance.now();
    try {
      const response = await fetch(address, { headers: version ? { "If-None-Match": version } : {} });
      offline.textContent = response.redirected ? "Signed out" : "This page may be out of date";
      offline.hidden = response.status === 304 || (response.ok && !response.redirected);
      if (response.ok && !response.redirected) {
        const page = parse(await response.text());
        version = response.headers.get("ETag");
        document.title = page.title;
        for (const id of ["sections", "main"]) morph(document.getElementById(id), page.getElementById(id));
      }
      took = Math.min((performance.now() - began) / 1000, 10);
    } catch {
      offline.textContent = "Reconnecting…";
      offline.hidden = false;
    }
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  const card = form.closest("[data-question]");
  if (card || form.ariaBusy) event.preventDefault(); // a second click must not fork or signal twice
  if (card) answer(card, form, event.submitter);
  else if (form.getAttribute("method") === "post") form.ariaBusy = "true";
});

// Back may bring a page back just as it was left. A form that was sent from it starts afresh, with an unspent key.
addEventListener("pageshow", ({ persisted }) => {
  for (const form of persisted ? document.querySelectorAll("form[aria-busy]") : []) {
    form.ariaBusy = null;
    const key = form.querySelector('[type="hidden"][name="key"]');
    if (!key) continue;
    form.reset();
    key.value += "+";
  }
});

document.addEventListener("click", ({ target }) => {
  for (const popup of document.querySelectorAll(".popup[open]")) popup.open = popup.contains(target);
});

document.addEventListener("keydown", (event) => {
  const popup = document.querySelector(".popup[open]");
  if (event.key === "Escape" && popup) {
    popup.open = false;
    popup.querySelector("summary").focus();
  } else if (event.key === "/" && !event.target.matches("input, textarea, select") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    document.getElementById("query")?.focus();
  }
});

for (const chosen of document.querySelectorAll("[data-reveal]")) {
  const list = chosen.closest("nav");
  list.scrollTop = chosen.offsetTop - list.clientHeight / 2;
}
for (const canvas of document.querySelectorAll(".canvas")) {
  canvas.scrollLeft = canvas.querySelector("g.end").getBoundingClientRect().left - innerWidth / 2;
}
keepCurrent();
