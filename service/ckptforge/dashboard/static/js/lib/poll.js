// Asking again and again, but not from a hidden tab.

import { connection, get, Problem } from "./api.js";

const LONGEST_RETRY_SECONDS = 8;

/**
 * Runs `look(read)` until `signal` aborts. `look` returns the seconds until its next run, or nothing to stop;
 * `read` is a GET that sends ETags. An outage is announced and retried, and a refusal goes to `onRefused`.
 * Returns a function that makes the next run happen at once.
 */
export function poll(signal, look, onRefused) {
  const known = new Map();
  let wake = () => {};
  let hurried = false;

  async function read(path, options) {
    const value = await get(path, { known, ...options });
    signal.throwIfAborted();
    return value;
  }

  async function run() {
    for (let failures = 0; !signal.aborted;) {
      let seconds;
      hurried = false;
      try {
        seconds = await look(read);
        failures = 0;
        connection.onOutage(null);
      } catch (error) {
        if (signal.aborted) return;
        if (!(error instanceof Problem)) throw error;
        const mayPass = error.isOutage || error.status >= 500;
        connection.onOutage(mayPass ? error.message : null);
        if (!mayPass) return onRefused(error);
        seconds = Math.min(2 ** failures++, LONGEST_RETRY_SECONDS);
      }
      if (seconds === undefined) return;
      if (!hurried) await rest(seconds);
      while (document.hidden && !signal.aborted) await rest(3600);
    }
  }

  function rest(seconds) {
    let timer;
    return new Promise((resolve) => {
      wake = resolve;
      timer = setTimeout(resolve, seconds * 1000);
    }).finally(() => clearTimeout(timer));
  }

  document.addEventListener("visibilitychange", () => wake(), { signal });
  run();
  return () => {
    hurried = true;
    wake();
  };
}
