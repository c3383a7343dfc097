// Every page works without this. It keeps the inbox fresh, and adds buttons that copy.
"use strict";

const PAUSE_MS = 4000;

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

async function keepFresh() {
  const status = document.querySelector("[data-status]");
  const working = await refresh().then(() => true, () => false);
  const text = working ? "Updates by itself" : "The gateway is not answering, so this may be out of date";
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("stale", !working);
  setTimeout(keepFresh, PAUSE_MS);
}

if (document.querySelector("[data-live]")) setTimeout(keepFresh, PAUSE_MS);

if (navigator.clipboard) document.documentElement.classList.add("can-copy");

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.parentElement.querySelector("pre").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
