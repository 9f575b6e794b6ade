// The place on a page that says why the user's last action was not carried out.

import { Problem } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { poll } from "../lib/poll.js";
import { button, errorNotice } from "./widgets.js";

/** `isShownElsewhere(problem)` may find a better place for a problem, such as beside a field. */
export function refusals(signal, selector, isShownElsewhere = () => false) {
  const element = h(`${selector}.refusal`);
  let showing = new AbortController();

  function clear() {
    showing.abort();
    showing = new AbortController();
    update(element);
  }

  function show(notice) {
    update(element, notice, button("Dismiss", clear, { class: "quiet small" }));
    element.scrollIntoView({ block: "nearest" });
  }

  /** It goes on after the notice is dismissed, since the banner too waits for an answer. */
  function sayWhenBack(dismissal) {
    async function look(read) {
      await read("readyz");
      if (!dismissal.aborted) show(h("div.notice", { role: "status" }, "The service is back. Try again."));
    }
    poll(signal, look, () => {});
  }

  const attempted = (action) => async (argument) => {
    clear();
    try {
      await action(argument);
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
      if (!isShownElsewhere(problem)) show(errorNotice(problem));
      if (problem.isOutage) sayWhenBack(showing.signal);
    }
  };

  return { element, clear, attempted };
}
