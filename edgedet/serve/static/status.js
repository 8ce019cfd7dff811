// The site's name and health at the top, the banner for a lost connection, and the footer.

import { element, setText, syncChildren } from "./dom.js";
import { number } from "./format.js";

const BANNERS = {
  gone: "The service does not answer, so nothing here is current. Reconnecting…",
  full: "The service has as many viewers as it allows. Waiting for a free place…",
};

function showPills(pills) {
  syncChildren(document.querySelector("#health"), pills, {
    key: (_, index) => index,
    create: () => element("span", { class: "pill" }),
    update: (node, { text, tone }) => {
      setText(node, text);
      node.dataset.tone = tone;
    },
  });
}

function camerasPill(cameras) {
  const up = cameras.filter(({ state }) => state === "up").length;
  const text = `${up} of ${cameras.length} ${cameras.length === 1 ? "camera" : "cameras"} live`;
  if (cameras.some(({ state }) => state === "down")) return { text, tone: "bad" };
  return { text, tone: up === cameras.length ? "good" : "idle" };
}

function outputPill({ name, connected, waiting }) {
  if (connected) return { text: `${name} connected`, tone: "good" };
  if (waiting) return { text: `${name}: ${number(waiting)} waiting`, tone: "bad" };
  return { text: `${name} not connected`, tone: "idle" };
}

export function showSite({ name, version, model, cameras, outputs }) {
  setText(document.querySelector("#site-name"), name || "edgedet");
  setText(document.querySelector("title"), name ? `${name} · edgedet` : "edgedet");
  setText(document.querySelector("#about"), `edgedet ${version} · ${model.name} on ${model.backend}`);
  showPills([camerasPill(cameras), ...outputs.map(outputPill)]);
}

/** `state` is "live", "gone", "full" or "login". */
export function showConnection(state) {
  const banner = document.querySelector("#banner");
  document.body.dataset.connection = state;
  banner.hidden = !BANNERS[state];
  setText(banner, BANNERS[state] ?? "");
  if (state !== "live") showPills(state === "gone" ? [{ text: "Offline", tone: "bad" }] : []);
}
