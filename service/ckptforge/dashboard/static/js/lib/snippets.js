// Code for users to paste. Whatever they typed stays one quoted value.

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
  const hasLocal = (name) => output.uri.startsWith("/") && files.some((file) => file.name === name);
  if (output.format === "gguf") {
    const file = output.uri.endsWith(".gguf") ? output.uri : `${output.uri}/${files[0].name}`;
    return { "llama.cpp": `llama-server --model ${shellWord(file.startsWith("/") ? file : files[0].name)}` };
  }
  const ways = { ckptforge: `from ckptforge_workers import load\nstate_dict = load(${uri})` };
  if (hasLocal("adapter_config.json")) {
    return { PEFT: `from peft import PeftModel\nmodel = PeftModel.from_pretrained(base_model, ${uri})` };
  }
  if (hasLocal("config.json") && !/\.(safetensors|pt|pth|bin)$/.test(output.uri)) {
    ways.Transformers = [
      "import transformers",
      `path = ${uri}`,
      "architecture = transformers.AutoConfig.from_pretrained(path).architectures[0]",
      "model = getattr(transformers, architecture).from_pretrained(path)",
    ].join("\n");
  }
  return ways;
}
