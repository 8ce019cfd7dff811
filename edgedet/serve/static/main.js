// Joins the parts of the page. The address `#camera=NAME` opens one camera.

import { CameraGrid } from "./camera-grid.js";
import { EventList } from "./events.js";
import { CountHistory } from "./history.js";
import { Live } from "./live.js";
import { Login } from "./login.js";
import { showConnection, showSite } from "./status.js";

const main = document.querySelector("#site");
const back = document.querySelector("#back");
const login = new Login(() => live.connect());
const grid = new CameraGrid((widths) => live.watch(widths));
const counts = new CountHistory();
const events = new EventList();
let site = null;
let connection = null;

/** The name of the camera that is open, or null for the overview. */
function openCamera() {
  const names = site.cameras.map(({ name }) => name);
  if (names.length === 1) return names[0];
  const name = new URLSearchParams(location.hash.slice(1)).get("camera");
  return names.includes(name) ? name : null;
}

function render() {
  const open = openCamera();
  main.hidden = false;
  back.hidden = open === null || site.cameras.length === 1;
  showSite(site);
  grid.update(site.cameras, open);
  counts.update(site, open);
  events.update(site, open);
}

function refreshActivity() {
  counts.refresh.soon();
  events.refresh.soon();
}

function setConnection(state) {
  if (state === connection) return;
  connection = state;
  showConnection(state);
  if (state === "live") refreshActivity(); // Events may have been stored in the meantime.
}

const live = new Live({
  session(session) {
    if (!login.update(session)) return;
    site = null;
    main.hidden = true;
    setConnection("login");
  },
  site(newest) {
    site = newest;
    render();
  },
  connection: setConnection,
  events: refreshActivity,
  picture: (frame, jpeg) => grid.showPicture(frame, jpeg),
});

addEventListener("hashchange", () => {
  if (!site) return;
  render();
  showConnection(connection);
  scrollTo(0, 0);
});
live.connect();
