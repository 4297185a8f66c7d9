/** The canvas's colours, and which theme the page has. styles/base.css has those of the elements. */

export interface Theme {
  name: "light" | "dark";
  background: string;
  stripe: string;
  text: string;
  faint: string;
  rule: string;
  fault: string;
  wait: string;
  accent: string;
}

const LIGHT: Theme = {
  name: "light",
  background: "#ffffff",
  stripe: "#f6f7f9",
  text: "#1c2128",
  faint: "#5d6673",
  rule: "#dde1e6",
  fault: "#c8202f",
  wait: "#8f5a00",
  accent: "#1769d2",
};

const DARK: Theme = {
  name: "dark",
  background: "#15181c",
  stripe: "#1c2026",
  text: "#e4e8ee",
  faint: "#98a2b0",
  rule: "#333a44",
  fault: "#ff7a80",
  wait: "#e9b04c",
  accent: "#69adff",
};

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
