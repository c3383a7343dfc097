// Every page works without this. It keeps the inbox fresh, adds buttons that copy, and catches slips of the hand.
"use strict";

const PAUSE_MS = 4000;
let working = true;

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
  if (response.redirected) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [shown, fresh] = [document, page].map((it) => it.querySelector("[data-live]"));
  document.title = page.title;
  if (shown.innerHTML === fresh.innerHTML || !getSelection().isCollapsed) return;
  const focused = shown.contains(document.activeElement) && document.activeElement.getAttribute("href");
  shown.replaceChildren(...fresh.childNodes);
  [...shown.querySelectorAll("a")].find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
}

function showStatus() {
  const status = document.querySelector("[data-status]");
  const paused = !getSelection().isCollapsed;
  const usual = paused ? "Paused while text is selected" : "Updates by itself";
  const text = working ? usual : "The gateway is not answering, so this may be out of date";
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("stale", !working);
  status.classList.toggle("paused", paused);
}

async function keepFresh() {
  working = await refresh().then(() => true, () => false);
  showStatus();
  setTimeout(keepFresh, PAUSE_MS);
}

if (document.querySelector("[data-live]")) {
  showStatus();
  document.addEventListener("selectionchange", showStatus);
  setTimeout(keepFresh, PAUSE_MS);
}

// The second half of a double click may land on the next page, and on another button.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("button[name=action]")) event.preventDefault();
});

// Signing out, or sending another form of the page, would lose a typed note.
document.addEventListener("submit", (event) => {
  const notes = [...document.querySelectorAll("textarea")].filter((note) => note.value !== note.defaultValue);
  const losesOne = notes.some((note) => note.form !== event.target && note.value.trim());
  if (losesOne && !confirm("The note that you have typed will not be saved. Go on?")) event.preventDefault();
});

if (navigator.clipboard) document.documentElement.classList.add("can-copy");

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.parentElement.querySelector("pre").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
