import type { Adapter } from "./engine/adapter.js";

const PARTS = ["Play", "Attention", "Accuracy", "Check", "Benchmark", "Library"];
const KINDS = { gpu: "WebGPU", software: "WebGPU, software", cpu: "no WebGPU" };
const STAGES = [
  ["Read", "a token's keys"],
  ["Rotate", "by its position"],
  ["Quantise", "to the cache type"],
  ["Scatter", "into its slot"],
];

export function Masthead({ adapter, isBroken }: { adapter?: Adapter; isBroken: boolean }) {
  const status = isBroken ? "Not running" : "Looking for a GPU…";
  return (
    <header class="masthead">
      <span class="brand">
        <img src="icon.svg" alt="" width={26} height={26} />
        kvrope
      </span>
      <nav>
        {PARTS.map((part) => (
          <a key={part} href={`#${part.toLowerCase()}`}>
            {part}
          </a>
        ))}
      </nav>
      <output class="adapter" aria-label="Adapter" data-kind={adapter?.kind}>
        {adapter ? `${adapter.name} (${KINDS[adapter.kind]})` : status}
      </output>
    </header>
  );
}

export function Introduction() {
  return (
    <div class="introduction">
      <div>
        <h1>The KV cache, live in your browser</h1>
        <p>
          For each token and layer, a language model rotates the keys (RoPE) and stores them in a
          cache. kvrope does that in one kernel, with exact angles at any position, and attends
          straight from the cache in any format.
        </p>
      </div>
      <figure class="stages">
        <ol>
          {STAGES.map(([stage, what]) => (
            <li key={stage}>
              <strong>{stage}</strong> {what}
            </li>
          ))}
        </ol>
        <figcaption>one kernel, on CUDA, SYCL and WebGPU</figcaption>
      </figure>
    </div>
  );
}

export function AdapterNotice({ adapter }: { adapter: Adapter }) {
  if (adapter.kind !== "cpu") return null;
  return (
    <div class="notice" role="note">
      <p>
        <strong>WebGPU isn't available, so Play runs on your processor.</strong> To get it, use a
        current Chrome, Edge, Firefox or Safari with graphics acceleration on, and open this page
        over HTTPS or from localhost. On Linux, Chrome may need{" "}
        <code>chrome://flags/#enable-unsafe-webgpu</code>, and Firefox{" "}
        <code>dom.webgpu.enabled</code> in <code>about:config</code>.
      </p>
      <small>{adapter.reason}</small>
    </div>
  );
}
