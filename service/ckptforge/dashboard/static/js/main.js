// Shows the page that the address names. A page gets a signal that aborts when the user leaves it.

import { drafts } from "./form/drafts.js";
import { currentAddress } from "./lib/address.js";
import { apiKey, connection } from "./lib/api.js";
import { h, ignoreStrayClicks } from "./lib/dom.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { keyPage } from "./pages/key.js";
import { newJobPage } from "./pages/new-job.js";
import { runPage } from "./pages/run.js";
import { workersPage } from "./pages/workers.js";

const PAGES = { "/new": newJobPage, "/run": runPage, "/workers": workersPage };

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
  const { path, query } = currentAddress();
  const id = path.match(/^\/jobs\/([\w-]+)$/)?.[1];
  const links = [...document.querySelectorAll(".bar nav a")];
  const current = links.find(({ hash }) => hash === `#${path}`) ?? links[0];
  for (const link of links) link.ariaCurrent = link === current ? "page" : null;
  show(id ? jobPage : (PAGES[path] ?? jobsPage), { id, query });
}

connection.onUnauthorized = () => {
  // Several calls may be refused, and a later one must not wipe what is being typed.
  if (shown !== keyPage) show(keyPage, { onEntered: route });
};
connection.onOutage = (reason) => {
  const message = reason ? `${reason} What you see may be out of date. Trying again…` : "";
  if (offline.textContent !== message) offline.textContent = message;
};

function lock() {
  apiKey.forget();
  drafts.dropAll(); // the form opens without a key
  show(keyPage, { onEntered: route });
}
const otherTabs = new BroadcastChannel("ckptforge.lock");
otherTabs.onmessage = lock;
forgetKey.onclick = () => {
  otherTabs.postMessage(null);
  lock();
};

ignoreStrayClicks();
addEventListener("hashchange", route);
route();
