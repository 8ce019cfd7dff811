// One event in words, with its snapshot, which opens large.

import { element, setText } from "./dom.js";
import { day, duration, second } from "./format.js";

/** An event's sentence, and its tag's text and CSS class. */
function describe(event) {
  const who = `${event.class} #${event.id}`;
  switch (event.event) {
    case "cross":
      return { text: `${who} crossed ${event.name}`, tag: event.direction, tone: event.direction };
    case "enter":
      return { text: `${who} entered ${event.name}`, tag: "enter", tone: "visits" };
    case "exit":
      return { text: `${who} left ${event.name} after ${duration(event.seconds)}`, tag: "exit", tone: "visits" };
    case "camera_down":
      return { text: `Camera went down. ${event.reason}`, tag: "down", tone: "down" };
    case "camera_up":
      return { text: "Camera is up", tag: "up", tone: "in" };
    default:
      return { text: event.event, tag: "event", tone: "" };
  }
}

function openSnapshot(address, title, detail) {
  const dialog = document.querySelector("#snapshot");
  setText(dialog.querySelector("h2"), title);
  setText(dialog.querySelector("p"), detail);
  dialog.querySelector("img").src = address;
  dialog.onclick = ({ target }) => {
    if (target === dialog) dialog.close();
  };
  dialog.showModal();
}

export function eventRow(event) {
  const { text, tag, tone } = describe(event);
  const time = new Date(event.utc);
  const detail = `${event.camera} · ${day(time)}, ${second(time)}`;

  const blank = element("span", { class: "thumbnail" }, "No picture");
  let thumbnail = blank;
  if (event.snapshot) {
    const image = element("img", { loading: "lazy", alt: `Snapshot: ${text}`, src: event.snapshot });
    thumbnail = element("button", { class: "thumbnail" }, image);
    thumbnail.onclick = () => openSnapshot(event.snapshot, text, detail);
    image.onerror = () => thumbnail.replaceWith(blank); // Snapshots expire before their events.
  }
  const words = element("div", {}, element("p", {}, text), element("p", { class: "muted" }, detail));
  return element("li", {}, thumbnail, words, element("span", { class: `tag ${tone}` }, tag));
}
