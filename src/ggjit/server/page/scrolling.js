// Keeps the end of the conversation in view, whatever changes size, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_END = 48; // pixels

const [scroller, toEnd] = [byId("scroller"), byId("to-end")];
let following = true;
let lastTop = 0;

function setFollowing(value) {
  following = value;
  toEnd.hidden = value;
}

export function followEnd() {
  setFollowing(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  const gap = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  if (scroller.scrollTop < lastTop && gap > 2) setFollowing(false);
  else if (gap < NEAR_END) setFollowing(true);
  lastTop = scroller.scrollTop;
});
toEnd.addEventListener("click", () => {
  followEnd();
  scroller.focus();
});

const sizes = new ResizeObserver(() => following && followEnd());
sizes.observe(scroller);
sizes.observe(byId("log"));
