/** Reads UTF-8, or the UTF-16 with a byte order mark that Windows PowerShell's `>` writes. */
export async function readText(file: File, mostMib: number): Promise<string> {
  if (file.size > mostMib * 2 ** 20) throw new Error(`the file is larger than ${mostMib} MiB`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = bytes[0] === 0xff && bytes[1] === 0xfe ? "UTF-16" : "UTF-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`the file is not ${encoding} text`);
  }
}

export function download(name: string, json: string) {
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
