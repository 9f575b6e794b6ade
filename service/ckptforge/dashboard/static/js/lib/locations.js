// What the spelling of a path or URL says.

const FORMAT_BY_ENDING = { safetensors: "safetensors", pt: "torch", pth: "torch", bin: "torch", gguf: "gguf" };

const segments = (uri) =>
  uri
    .replace(/^\w+:\/\//, "")
    .split("/")
    .filter(Boolean);

/** The last two segments, which usually name the run and the checkpoint. */
export const shortName = (uri) => segments(uri).slice(-2).join("/") || uri;

/** The format of an output that is one file; nothing for a folder. */
export const formatOfFile = (uri = "") => FORMAT_BY_ENDING[uri.match(/\.(safetensors|pt|pth|bin|gguf)\/*$/)?.[1]];

export const manifestName = (uri) => (formatOfFile(uri) ? `${segments(uri).at(-1)}.ckptforge.json` : "ckptforge.json");
