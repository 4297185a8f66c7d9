/** How a headline looks. The monitor decides what it says. */

import type { Headline } from "../data/messages";

type Level = Headline["level"];

const LOOKS: Record<Level, [tone: string, sign: string]> = {
  fault: ["fault", "▲"],
  attention: ["warn", "△"],
  warning: ["warn", "△"],
  waiting: ["warn", "◷"],
  inconclusive: ["none", "?"],
  unknown: ["none", "?"],
  healthy: ["good", "✓"],
  ended: ["none", "■"],
};
const BY_URGENCY = Object.keys(LOOKS);

export function toneOf({ level }: Headline): string {
  return LOOKS[level][0];
}

export function badgeOf({ level, label }: Headline): string {
  return `${LOOKS[level][1]} ${label}`;
}

/** Lower is more urgent. */
export function urgency({ level }: Headline): number {
  return BY_URGENCY.indexOf(level);
}

/** For a view with no fresh state. It keeps the words of a fault, and never claims health. */
export function outdated(last: Headline, label: string): Headline {
  const text = last.level === "healthy" ? "What the job is doing now is not known." : `Last seen: ${last.text}`;
  return { level: "unknown", label, text };
}
