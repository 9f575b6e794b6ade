// What a manifest or a plan says of the model: figures, size by module, and files.

import { h } from "../lib/dom.js";
import { compact, counted, duration, percent, size } from "../lib/format.js";
import { manifestName } from "../lib/locations.js";
import { button, card, copyButton, facts, prose } from "./widgets.js";

const BARS_AT_FIRST = 8;

export function figures({ model, stats, check, quantization, dry_run: isPlan }) {
  const pairs = [
    ["Parameters", compact(model.parameters)],
    ["Tensors", model.tensors.toLocaleString("en")],
    [isPlan ? "To read" : "Read", size(stats.bytes_read)],
    [isPlan ? "To write" : "Written", size(stats.bytes_written)],
    isPlan
      ? ["Dtype", Object.keys(model.bytes_by_dtype).join(", ")]
      : [`Time on ${stats.device}`, duration(stats.seconds)],
    ["Peak memory", (isPlan ? "≈ " : "") + size(stats.peak_memory)],
  ];
  const findings = [...(quantization ? losses(quantization) : []), ...(check ? loading(check, model) : [])];
  return h("div.card", facts(pairs, "figures"), findings.length > 0 && facts(findings, "findings"));
}

/** What quantizing lost. */
function losses({ scheme, tensors, mean_relative_error: mean, worst_relative_error: worst, worst_tensor: name }) {
  return [
    ["Quantized", [`${counted(tensors, "tensor")} to `, h("code", scheme)]],
    ["Mean relative error", percent(mean)],
    ["Worst relative error", [`${percent(worst)} in `, h("code", name)]],
  ];
}

/** What the gate found. */
function loading({ model_class: checkedAs, reason, excused, unused }, { left_out: leftOut }) {
  const names = (list) => list.length > 0 && h("code", list.join(", "));
  return [
    checkedAs ? ["Loads as", h("code", checkedAs)] : ["Loading not checked", prose(reason)],
    ["Changed on purpose", names(excused)],
    ["Not used by the class", names(unused)],
    ["Tied, so not written", names(leftOut)],
  ];
}

export function modulesCard(model) {
  const modules = Object.entries(model.bytes_by_module).sort(([, one], [, other]) => other - one);
  const total = modules.reduce((sum, [, bytes]) => sum + bytes, 0);
  if (!total) return null;
  const bars = modules.map(([name, bytes]) =>
    h(
      "li",
      h("code", name),
      h("span", size(bytes)),
      h(
        "svg",
        { "aria-hidden": "true" },
        h("rect", { width: `${(100 * bytes) / modules[0][1]}%`, height: "100%", rx: 2 }),
      ),
      h("span.muted", `${((100 * bytes) / total).toFixed(1)}%`),
    ),
  );
  const rest = bars.length > BARS_AT_FIRST + 1 ? bars.splice(BARS_AT_FIRST) : [];
  const more = rest.length > 0 && h("details", h("summary", `${rest.length} more`), h("ul.chart", rest));
  return card(
    "Size by module",
    Object.keys(model.bytes_by_dtype).join(", "),
    h("div.padded", h("ul.chart", bars), more),
  );
}

const nameAndSize = (name, bytes) => [h("code.name", name), h("span.size", size(bytes))];

/** For files that are not there yet, or no longer. */
export function fileNamesCard(title, { files }) {
  const rows = files.map((file) => h("li", nameAndSize(file.name, file.size)));
  return card(title, null, h("ul.files", rows));
}

export function filesCard({ files, recipe }, download) {
  const row = ({ name, size: bytes, sha256 }) =>
    h(
      "li",
      nameAndSize(name, bytes),
      h(
        "span.checksum",
        h("code.muted", { title: `SHA-256 ${sha256}` }, sha256.slice(0, 12)),
        copyButton(sha256, `the SHA-256 of ${name}`),
      ),
      button("Download", () => download(name), { class: "small", "aria-label": `Download ${name}` }),
    );
  const manifest = button("Download manifest", () => download(manifestName(recipe.output.uri)), {
    class: "quiet small",
  });
  return card("Files", manifest, h("ul.files", files.map(row)));
}
