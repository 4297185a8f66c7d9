import assert from "node:assert/strict";
import { test } from "node:test";
import { duration, instant, ranges } from "../src/view/format";

test("ranks are written as ranges, and a long list is cut short", () => {
  assert.equal(ranges([5, 0, 1, 2, 7, 8]), "0-2, 5, 7, 8");
  assert.equal(ranges([0, 2, 4, 6], 2), "0, 2, … (4 in all)");
});

test("a duration has the unit that suits it", () => {
  assert.deepEqual([0.25, 26, 3700, 125_000, NaN].map(duration), ["250 µs", "26 ms", "3.7 s", "2 min 5 s", "–"]);
});

test("a time has enough digits to tell it from the next tick", () => {
  assert.deepEqual([instant(1234.5, 100), instant(1234.5, 0.5)], ["1.2 s", "1.2345 s"]);
});
