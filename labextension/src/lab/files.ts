/** Opening a .nbflight file from the file browser. */

import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { Notification, WidgetTracker } from "@jupyterlab/apputils";
import { ABCWidgetFactory, Base64ModelFactory, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import type { DumpResult } from "../data/messages";
import { fileSource, request } from "../sources/server";
import { messageOf } from "../view/format";
import { OPEN_FILE_EVENT } from "../view/jump";
import { icon } from "./icon";
import { Panel } from "./panels";

const NAME = "nbflight";

/** The server extension reads the file, so JupyterLab need not download it too. */
class UnreadModelFactory extends Base64ModelFactory {
  override get name(): string {
    return NAME;
  }

  override get fileFormat() {
    return null;
  }
}

class RecordingFactory extends ABCWidgetFactory<DocumentWidget<Panel>> {
  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Panel> {
    const content = new Panel(fileSource(() => context.localPath));
    const widget = new DocumentWidget({ context, content });
    // Nothing of the file is in the model, so saving it would fail or, worse, empty the file.
    context.save = async () => undefined;
    const revert = context.revert.bind(context);
    context.revert = () => revert().then(() => content.load());
    context.pathChanged.connect(() => content.load());
    content.load();
    widget.title.icon = icon;
    return widget;
  }
}

export function addFileType({ docRegistry, commands }: JupyterFrontEnd, restorer: ILayoutRestorer | null): void {
  document.addEventListener(OPEN_FILE_EVENT, async (event) => {
    try {
      const { path } = await request<DumpResult>("locate", { path: (event as CustomEvent<string>).detail });
      await commands.execute("docmanager:open", { path, factory: NAME });
    } catch (error) {
      Notification.info(messageOf(error), { autoClose: 6000 });
    }
  });
  const tracker = new WidgetTracker<DocumentWidget<Panel>>({ namespace: "nbflight-files" });
  const fileTypes = [NAME];
  const factory = new RecordingFactory({
    name: NAME,
    modelName: NAME,
    fileTypes,
    defaultFor: fileTypes,
    readOnly: true,
  });
  factory.widgetCreated.connect((_, widget) => void tracker.add(widget));
  docRegistry.addFileType({
    name: NAME,
    displayName: "nbflight recording",
    extensions: [".nbflight"],
    fileFormat: "base64",
    icon,
  });
  docRegistry.addModelFactory(new UnreadModelFactory());
  docRegistry.addWidgetFactory(factory);
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: NAME }),
    name: ({ context }) => context.path,
  });
}
