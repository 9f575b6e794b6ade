// Shows the page that the address names. A page gets a signal that aborts when the user leaves it.

import { apiKey, connection } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { keyPage } from "./pages/key.js";
import { newJobPage } from "./pages/new-job.js";

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const forgetKey = document.getElementById("forget-key");
let visit = new AbortController();
let shown;

function show(page, options) {
  visit.abort();
  visit = new AbortController();
  forgetKey.hidden = !apiKey.get();
  connection.onOutage(null);
  // Another filter or page of the list is drawn over the last, so that the focus stays on the link just used.
  if (page !== jobsPage || shown !== jobsPage) {
    main.replaceChildren(h("div.page"));
    main.focus();
  }
  shown = page;
  scrollTo(0, 0);
  page({ root: main.firstChild, signal: visit.signal, ...options });
}

function route() {
  const [path, search] = location.hash.slice(1).split("?");
  const id = path.match(/^\/jobs\/([\w-]+)$/)?.[1];
  const section = path === "/new" ? "#/new" : "#/";
  for (const link of document.querySelectorAll(".bar nav a")) link.ariaCurrent = link.hash === section ? "page" : null;
  show(id ? jobPage : path === "/new" ? newJobPage : jobsPage, { id, query: new URLSearchParams(search) });
}

connection.onUnauthorized = () => show(keyPage, { onEntered: route });
connection.onOutage = (reason) => {
  const message = reason ? `${reason} What you see may be out of date. Trying again…` : "";
  if (offline.textContent !== message) offline.textContent = message;
};
forgetKey.onclick = () => {
  apiKey.forget();
  show(keyPage, { onEntered: route });
};
addEventListener("hashchange", route);
route();
