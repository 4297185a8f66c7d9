/** The canvas's colours, and which theme the page has. styles/view.css has those of the elements. */

export interface Theme {
  name: "light" | "dark";
  paper: string;
  stripe: string;
  ink: string;
  faint: string;
  rule: string;
  fault: string;
  wait: string;
  accent: string;
}

const LIGHT: Theme = {
  name: "light",
  paper: "#ffffff",
  stripe: "#f6f7f9",
  ink: "#1c2128",
  faint: "#5d6673",
  rule: "#dde1e6",
  fault: "#c8202f",
  wait: "#8f5a00",
  accent: "#1769d2",
};

const DARK: Theme = {
  name: "dark",
  paper: "#15181c",
  stripe: "#1c2026",
  ink: "#e4e8ee",
  faint: "#98a2b0",
  rule: "#333a44",
  fault: "#ff7a80",
  wait: "#e9b04c",
  accent: "#69adff",
};

/** Operations that share a colour. Red is kept for faults. */
export const FAMILIES = [
  { name: "all_reduce", pattern: /^all_reduce/, colour: "#3577d4" },
  { name: "all_gather", pattern: /^all_gather/, colour: "#12897b" },
  { name: "reduce_scatter", pattern: /^reduce_scatter/, colour: "#8559d6" },
  { name: "all_to_all", pattern: /^all_to_all/, colour: "#bb4d9c" },
  { name: "broadcast", pattern: /^broadcast/, colour: "#b8691a" },
  { name: "reduce, gather, scatter", pattern: /^(reduce|gather|scatter)$/, colour: "#8c7a12" },
  { name: "send", pattern: /^send/, colour: "#4c8a28" },
  { name: "recv", pattern: /^recv/, colour: "#1887ab" },
  { name: "barrier", pattern: /barrier/, colour: "#6b7686" },
  { name: "set-up, other", pattern: /^/, colour: "#8a7968" },
];

export function familyOf(op: string): number {
  return FAMILIES.findIndex((family) => family.pattern.test(op));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function currentTheme(): Theme {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "true" ? LIGHT : DARK;
  if (vscodeThemeKind) return vscodeThemeKind.includes("light") ? LIGHT : DARK;
  return prefersDark.matches ? DARK : LIGHT;
}

export function watchTheme(changed: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(changed);
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  prefersDark.addEventListener("change", changed, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}
