// Keeps each [data-live] part of a page current. Pages and forms work without it.
"use strict";

const PAUSE_MS = 2000;
const COUNTING_PAUSE_MS = 200;
const TIMEOUT_MS = 30000;
const button = document.getElementById("live");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const parts = () => all("[data-live]");
const shown = new Map(parts().map((part) => [part.id, part.innerHTML]));
const address = location.href; // with its notice, which the address bar loses below
let stopped = false;
let trouble = null;

const isEdited = (input) => input.value !== input.defaultValue || input.checked !== input.defaultChecked;
const reasons = (root) => all("form[id] [name=reason]:not([type=hidden])", root);
const typedReasons = (root) => reasons(root).filter((box) => box.value).map((box) => [box.form.id, box.value]);

function restoreReasons(typed) {
  for (const box of reasons(document)) box.value ||= new Map(typed).get(box.form.id) ?? "";
}

// Nothing moves under someone who types, selects, has opened something, or reads down a list.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.querySelector("details[open], input:focus, :active") !== null ||
    all("input", part).some(isEdited) ||
    (!selection.isCollapsed && selection.containsNode(part, true)) ||
    (part.dataset.live === "top" && (part.getBoundingClientRect().top < 0 || part.contains(document.activeElement)))
  );
}

// An approval's form must stay that of the rows which its reader saw.
function markOutdated(part, fresh) {
  const current = all("[name=seen]", fresh).map((input) => input.value);
  const outdated = all("[name=seen]", part).filter((input) => !current.includes(input.value));
  for (const input of all("[name=seen]", part)) input.form.querySelector(".outdated").hidden = !outdated.includes(input);
  return outdated.length > 0;
}

function showState() {
  const idle = document.querySelector("#body:not([data-live])") ? "Shown as it was loaded" : "Page is current";
  const state = stopped ? "Updates stopped" : trouble ?? (parts().some(isInUse) ? "Updates wait while you read" : idle);
  button.textContent = state;
  button.classList.toggle("on", state === "Page is current");
}

function replace(part, fresh) {
  const controls = () => all("a, button, summary, #done", part);
  const name = (control) => `${control.form?.id} ${control.getAttribute("href") ?? control.textContent}`;
  const focused = name(document.activeElement);
  const alike = () => controls().filter((control) => name(control) === focused);
  const place = alike().indexOf(document.activeElement);
  const known = new Set(all("li[id]", part).map((item) => item.id));
  shown.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  for (const key of ["live", "from", "down"]) {
    if (key in fresh.dataset) part.dataset[key] = fresh.dataset[key];
    else delete part.dataset[key];
  }
  for (const item of all("li[id]", part)) item.classList.toggle("arrived", !known.has(item.id));
  alike()[place]?.focus({ preventScroll: true });
}

async function load(from) {
  const answer = await fetch(from, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return new DOMParser().parseFromString(await answer.text(), "text/html");
}

// One request searches only so much of the ledger. This goes on to the first page that has an answer.
async function searchOn() {
  const heading = document.querySelector("#searching h2");
  const before = heading.textContent;
  heading.textContent = "Searching further back…";
  let next, page = document;
  while (page.getElementById("searching")) {
    next = page.querySelector("[rel=next]").getAttribute("href");
    page = await load(next).catch(() => new Document()); // the browser then says what failed
  }
  if (document.querySelector("input:focus")) heading.textContent = before;
  else location.replace(next);
}

const counting = () => document.querySelector("[data-from]")?.dataset.from;
let pinned; // a count's address, with its times fixed

// Gives what keeps the page from being current, if anything does.
async function refresh() {
  const page = await load((pinned ??= counting()) ?? address);
  const isSignedOut = page.querySelector(".sign-in") !== null;
  document.getElementById("signed-out").hidden = !isSignedOut;
  if (isSignedOut && !typedReasons(document).length) location.reload();
  if (isSignedOut) return "Signed out";
  const isDown = page.querySelector("[data-down]") !== null;
  let isOutdated = false;
  for (const part of parts()) {
    const fresh = page.getElementById(part.id);
    if (!fresh) throw new Error(`the answer lacks #${part.id}`);
    if (!isDown && markOutdated(part, fresh)) isOutdated = true;
    else if (!stopped && !isInUse(part) && fresh.innerHTML !== shown.get(part.id)) replace(part, fresh);
  }
  return isDown ? "No updates: the ledger is down" : isOutdated ? "Page is outdated" : null;
}

async function keepCurrent() {
  if (!stopped && !document.hidden) {
    const offline = "No updates: no answer";
    trouble = await refresh().catch(() => offline);
    document.getElementById("offline").hidden = trouble !== offline;
  }
  showState();
  setTimeout(keepCurrent, counting() ? COUNTING_PAUSE_MS : PAUSE_MS);
}

// Sending one form must not lose what was typed into another.
function keepReasons(except) {
  sessionStorage.setItem("reasons", JSON.stringify(typedReasons(document).filter(([id]) => id !== except)));
}

addEventListener("submit", (event) => keepReasons(event.target.getAttribute("id")));
restoreReasons(JSON.parse(sessionStorage.getItem("reasons") ?? "[]"));
sessionStorage.removeItem("reasons");

addEventListener("click", (event) => {
  if (!event.target.closest(".outdated button")) return;
  keepReasons();
  const first = new URL(location.href);
  first.searchParams.delete("keys_after");
  history.replaceState(null, "", first);
  location.reload();
});

addEventListener("keydown", (event) => {
  const menu = document.querySelector(".menu[open]");
  if (event.key !== "Escape" || !menu) return;
  menu.open = false;
  menu.querySelector("form").reset();
  menu.querySelector("summary").focus();
});

// An open menu would cover what has the focus. What was typed into it stays.
for (const type of ["focusin", "click"]) {
  addEventListener(type, (event) => {
    const menu = document.querySelector(".menu[open]");
    if (menu && !menu.contains(event.target)) menu.open = false;
  });
}

if (parts().length) {
  button.hidden = false;
  button.addEventListener("click", () => {
    stopped = !stopped;
    showState();
  });
  if (document.querySelector("[data-down]")) trouble = "No updates: the ledger is down";
  showState();
  setTimeout(keepCurrent, counting() ? 0 : PAUSE_MS);
}

if (document.getElementById("searching")) searchOn();

for (const text of all("[data-address]")) text.textContent = new URL(text.dataset.address, location.href);

// A notice is not part of an address that someone may pass on.
const passedOn = new URL(location.href);
if (passedOn.searchParams.has("done")) {
  passedOn.searchParams.delete("done");
  history.replaceState(null, "", passedOn);
}
