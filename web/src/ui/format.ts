const whole = new Intl.NumberFormat("en");
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (value: number) => whole.format(value);

/** Three significant digits, and an exponent for what is too small to read otherwise. */
export function figure(value: number): string {
  const isTiny = value !== 0 && Math.abs(value) < 1e-3;
  return (isTiny ? value.toExponential(1) : threeDigits.format(value)).replaceAll("-", "−");
}

export const percent = (fraction: number) => `${figure(100 * fraction)}%`;

export const plural = (number: number, noun: string) =>
  `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** An error's message with a full stop. */
export function sentence(error: unknown): string {
  const message = error instanceof Error ? error.message : String(error);
  return message.endsWith(".") ? message : `${message}.`;
}
