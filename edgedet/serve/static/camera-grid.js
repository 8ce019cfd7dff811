// All cameras' cards, and the choice of which pictures to ask for: only those that can be seen.

import { CameraCard } from "./camera-card.js";
import { syncChildren } from "./dom.js";

const PICTURE_WIDTHS = [320, 640, 1280, 1920]; // The sizes that the service encodes.
const MAX_STRETCH = 1.25; // A picture that is enlarged this much still looks sharp.
const MAX_PIXEL_RATIO = 2; // A phone's 3 would double the data for no visible gain.

function pictureWidth(stage) {
  const pixels = stage.clientWidth * Math.min(devicePixelRatio, MAX_PIXEL_RATIO);
  return PICTURE_WIDTHS.find((width) => width * MAX_STRETCH >= pixels) ?? PICTURE_WIDTHS.at(-1);
}

export class CameraGrid {
  #root = document.querySelector("#cameras");
  #cards = new Map();
  #onScreen = new WeakSet();
  #onWatch;
  #observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) this.#onScreen.add(target);
      else this.#onScreen.delete(target);
    }
    this.#watch();
  });

  /** `onWatch` gets the wanted pictures, as camera names with widths. */
  constructor(onWatch) {
    this.#onWatch = onWatch;
    document.addEventListener("visibilitychange", () => this.#watch());
  }

  /** Shows every camera, or only the one named `open`, with its editor. */
  update(cameras, open) {
    for (const [name, card] of this.#cards) {
      if (cameras.some((camera) => camera.name === name)) continue;
      this.#observer.unobserve(card.stage);
      this.#cards.delete(name);
    }
    this.#root.dataset.layout = open !== null ? "one" : cameras.length <= 4 ? "few" : "many";
    syncChildren(this.#root, cameras, {
      key: ({ name }) => name,
      create: ({ name }) => {
        const card = new CameraCard(name);
        this.#cards.set(name, card);
        this.#observer.observe(card.stage);
        return card.root;
      },
      update: (root, camera) => {
        root.hidden = open !== null && camera.name !== open;
        this.#cards.get(camera.name).update(camera, camera.name === open);
      },
    });
    this.#watch();
  }

  async showPicture(frame, jpeg) {
    await this.#cards.get(frame.camera)?.picture.show(frame, jpeg);
  }

  #watch() {
    const seen = [...this.#cards].filter(
      ([, card]) => !document.hidden && this.#onScreen.has(card.stage),
    );
    this.#onWatch(Object.fromEntries(seen.map(([name, card]) => [name, pictureWidth(card.stage)])));
  }
}
