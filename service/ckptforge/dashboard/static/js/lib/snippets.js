// Code for users to paste. Whatever they typed stays one quoted value.

import { formatOfFile } from "./locations.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonString = JSON.stringify; // each of JSON's escapes means the same in Python

export function curlCommand(url, request, needsKey) {
  return [
    `curl ${shellWord(url)}`,
    needsKey && '--header "Authorization: Bearer $CKPTFORGE_API_KEY"',
    "--header 'Content-Type: application/json'",
    `--data-raw ${shellWord(JSON.stringify(request, null, 2))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

/** Ways to load a job's result, by the library that each uses. Only ckptforge reads from a bucket. */
export function loadingCode({ recipe: { output }, result: { files } }) {
  const uri = pythonString(output.uri);
  const pretrained = pretrainedArguments(output.uri);
  const has = (name) => pretrained && files.some((file) => file.name === name);
  if (output.format === "gguf") {
    const file = formatOfFile(output.uri) ? output.uri : `${output.uri}/${files[0].name}`;
    return { "llama.cpp": `llama-server --model ${shellWord(file.startsWith("/") ? file : files[0].name)}` };
  }
  const ways = { ckptforge: `from ckptforge_workers import load\nstate_dict = load(${uri})` };
  if (has("adapter_config.json")) {
    return { PEFT: `from peft import PeftModel\nmodel = PeftModel.from_pretrained(base_model, ${pretrained})` };
  }
  if (has("config.json") && !formatOfFile(output.uri)) {
    ways.Transformers = [
      "import transformers",
      `architecture = transformers.AutoConfig.from_pretrained(${pretrained}).architectures[0]`,
      `model = getattr(transformers, architecture).from_pretrained(${pretrained})`,
    ].join("\n");
  }
  return ways;
}

/** What `from_pretrained` takes for a folder or a repository on the Hub. */
function pretrainedArguments(uri) {
  const [, repository, branch] = uri.match(/^hf:\/\/([^@]+)(?:@(.+))?$/) ?? [];
  if (!repository) return uri.startsWith("/") && pythonString(uri);
  return pythonString(repository) + (branch ? `, revision=${pythonString(branch.replaceAll(/%2F/gi, "/"))}` : "");
}
