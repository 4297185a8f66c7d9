import assert from "node:assert/strict";
import { test } from "node:test";
import { lineNow } from "../src/view/jump";

test("a line is found again after its cell was edited", () => {
  const lines = ["%%ranks", "# new", "if bad:", '    log(f"step {n}")', "if bad:"];
  assert.equal(lineNow(lines, { line: 2, source: "if bad:" }), 2);
  assert.equal(lineNow(lines, { line: 3, source: 'log(f"***")' }), 3);
  assert.equal(lineNow(lines, { line: 3, source: "if good:" }), -1);
});
