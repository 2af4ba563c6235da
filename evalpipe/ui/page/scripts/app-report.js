// Starts a run's page in the app, whose rows come from the server and can be labelled.

import { get } from "evalpipe/api";
import { byId, data, folded } from "evalpipe/dom";
import { labelBar } from "evalpipe/labelbar";
import { showRows } from "evalpipe/list";
import { settingsForm } from "evalpipe/settings";
import { toParams } from "evalpipe/view";

const ids = data.runs.map((run) => ["id", run.id]);

const source = {
  size: data.total,
  row: async (index) => (await get("/api/rows", [...ids, ["index", index]])).rows[0],
  page: (view, offset, limit) => get("/api/rows", [...ids, ...toParams(view), ["offset", offset], ["limit", limit]]),
};

const settings = settingsForm(() => dispatchEvent(new PopStateEvent("popstate")));
byId("list").before(folded("Settings for labelling", "labelling-settings", settings));
showRows(source, labelBar);
