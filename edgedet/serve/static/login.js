// The login form and the button that logs out.

import { logIn, logOut } from "./api.js";
import { setText } from "./dom.js";

export class Login {
  #form = document.querySelector("#login");
  #logout = document.querySelector("#logout");

  constructor(onLoggedIn) {
    const { password } = this.#form.elements;
    const error = this.#form.querySelector(".error");
    const submit = this.#form.querySelector("button");
    this.#form.onsubmit = async (event) => {
      event.preventDefault();
      setText(error, "");
      submit.disabled = true;
      try {
        await logIn(password.value);
        this.#form.reset();
        this.#form.hidden = true;
        onLoggedIn();
      } catch ({ message }) {
        setText(error, message);
        password.select();
      }
      submit.disabled = false;
    };
    // The reload drops every picture and event that the page holds. The browser's other tabs
    // follow, since their open sockets would go on showing the cameras.
    const tabs = new BroadcastChannel("logout");
    tabs.onmessage = () => location.reload();
    this.#logout.onclick = () =>
      logOut().then(
        () => {
          tabs.postMessage(null);
          location.reload();
        },
        ({ message }) => alert(`You are still logged in. ${message}`),
      );
  }

  /** Shows the form if `session` needs a login, and says whether it does. */
  update(session) {
    const needed = session.login_required && !session.logged_in;
    this.#form.hidden = !needed;
    this.#logout.hidden = needed || !session.login_required;
    if (needed) this.#form.elements.password.focus();
    return needed;
  }
}
