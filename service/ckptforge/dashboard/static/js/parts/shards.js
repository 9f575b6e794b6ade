// Who writes which file, in a job that is shared out.

import { h } from "../lib/dom.js";
import { counted, size } from "../lib/format.js";
import { card } from "./widgets.js";

const isStored = ({ state }) => ["stored", "spent"].includes(state);

export function shardsCard(shards) {
  if (!shards.length) return null;
  const cells = shards.map(({ name, state, worker }) =>
    h("span", { "data-state": state, title: worker ? `${name}, by ${worker}` : name }),
  );
  const begun = shards.filter(({ worker }) => worker);
  const writers = [...Map.groupBy(begun, ({ worker }) => worker)].sort(([one], [other]) => one.localeCompare(other));
  return card(
    "Files by worker",
    `${shards.filter(isStored).length} of ${shards.length} stored`,
    h("div.cells", { "aria-hidden": "true" }, cells),
    h("ul.writers", writers.map(writer)),
  );
}

function writer([worker, shards]) {
  const [stored, running] = [shards.filter(isStored), shards.filter((shard) => !isStored(shard))];
  const names = (some) => some.map(({ name }) => h("span.chip", name));
  const amount = `${counted(stored.length, "file")}, ${size(stored.reduce((sum, shard) => sum + shard.size, 0))}`;
  return h(
    "li",
    { "data-key": worker },
    h("h3", h("code", worker)),
    running.length > 0 && h("p.chips", h("span.muted", "Writing"), names(running)),
    stored.length > 0 && h("details", h("summary", `Stored ${amount}`), h("p.chips", names(stored))),
  );
}
