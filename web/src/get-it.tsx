import { Section } from "./ui/parts.js";

const USES = [
  ["To start with", "cargo run --example first_use", "README.md"],
  ["On your own machine", "cargo run --release -- bench", "docs/benchmarking.md"],
  ["In llama.cpp", "integrations/llama.cpp/build", "docs/llama-cpp.md"],
  ["In PyTorch", "pip install ./integrations/python", "docs/pytorch.md"],
  ["In a Rust engine", "cargo add kvrope --path kvrope", "docs/guide.md"],
  ["In candle", "cargo add --path kvrope/integrations/candle", "docs/candle.md"],
  ["In C or C++", "integrations/c/install PREFIX", "docs/c.md"],
];

export function GetIt() {
  return (
    <Section
      title="Library"
      lead="kvrope is a Rust crate under MIT or Apache-2.0. Each use starts from a checkout of it."
    >
      <div class="card stack">
        <dl class="uses">
          {USES.map(([use, command, page]) => (
            <div key={use}>
              <dt>{use}</dt>
              <dd>
                <code>{command}</code> <a href={page}>{page}</a>
              </dd>
            </div>
          ))}
        </dl>
      </div>
    </Section>
  );
}
