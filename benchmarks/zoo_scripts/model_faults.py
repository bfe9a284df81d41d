"""Faults of the model."""

from benchmarks.zoo_scripts.edits import ATTENDS, SGD, batch_norm, called, dropout, fault, output, prepared

FAULTY = {
    "plain_list": fault(
        "unregistered_weights",
        "self.middle =",
        "classify",
        ("nn.ModuleList([nn.Linear(48, 48)])", "[nn.Linear(48, 48), nn.Linear(48, 48)]"),
    ),
    "layer_in_forward": fault("unregistered_weights", "return nn.Linear", "classify", output("nn.Linear(48, 10)(x)")),
    "frozen_at_random": fault(
        "frozen_weights", "self.first =", "classify", prepared("model.requires_grad_(False).head.requires_grad_(True)")
    ),
    "no_activation": fault("no_nonlinearity", "nn.Linear(6", "regress", ("    nn.ReLU(),\n", "")),
    "one_unit": fault(
        "bottleneck",
        "self.middle =",
        "classify",
        ("[nn.Linear(48, 48)]", "[nn.Linear(48, 1)]"),
        ("Linear(48, 10)", "Linear(1, 10)"),
    ),
    "constant_start": fault(
        "initial_weights",
        "constant_",
        "classify",
        prepared("for weight in model.parameters():", "    nn.init.constant_(weight, 0.01)"),
    ),
    "unit_normal_start": fault(
        "initial_weights",
        "normal_",
        "classify",
        prepared("for weight in model.parameters():", "    nn.init.normal_(weight)"),
        SGD,
    ),
    "keep_probability": fault("dropout", "Dropout", "classify", dropout(0.95)),
    "dropout_always_on": called("dropout", "F.dropout", "classify", output("self.head(F.dropout(x))")),
    "statistics_never_move": called("batch_norm", "BatchNorm", "classify", batch_norm(", momentum=1e-4")),
    "batch_taken_for_time": called("mixed_samples", "nn.GRU", "sequences", (", batch_first=True", "")),
    "view_for_transpose": called(
        "mixed_samples",
        ".view",
        "sequences",
        (", batch_first=True", ""),
        ("self.reader(self.tokens(ids))[0]", "self.reader(self.tokens(ids).view(-1, len(ids), 16))[0].transpose(0, 1)"),
    ),
    "places_by_sample": called(
        "mixed_samples",
        "self.places[",
        "language",
        ("torch.randn(12, 32)", "torch.randn(100, 1, 32)"),
        ("[: ids.shape[1]]", "[: len(ids)]"),
    ),
    "scrambled_logits": fault(
        "swapped_axes",
        ".view",
        "language",
        ("model(given).flatten(0, 1), wanted.flatten()", "model(given).view(24, 16, 12), wanted"),
    ),
    "no_causal_mask": called("future_leak", "self.block =", "language", ("self.block(x, mask)", "self.block(x)")),
    "reads_the_padding": called(
        "padding",
        "states[:, -1]",
        "sequences",
        ("width = 8", "width = 60"),
        ("nn.GRU", "nn.RNN"),
        ("states[torch.arange(len(ids)), (ids != 0).sum(1) - 1]", "states[:, -1]"),
    ),
    "reads_padded_frames": called(
        "padding",
        "states[:, -1]",
        "sequences",
        ("width = 8", "width = 60"),
        ("nn.GRU", "nn.RNN"),
        ("nn.Embedding(8, 16)", "nn.Linear(7, 16)"),
        ("states[torch.arange(len(ids)), (ids != 0).sum(1) - 1]", "states[:, -1]"),
        ("model = Reader()", "ids = F.one_hot(ids)[..., 1:].float()\nmodel = Reader()"),
    ),
    "reads_the_first_step": called(
        "ignored_input",
        "states[:, 0]",
        "sequences",
        ("states[torch.arange(len(ids)), (ids != 0).sum(1) - 1]", "states[:, 0]"),
    ),
    "no_positions": called("order_blind", "self.reader =", "sequences", *ATTENDS),
    "detached_inside": called("cut_gradient", "detach", "classify", output("self.head(x.detach())")),
    "through_numpy": called("cut_gradient", ".data", "classify", output("self.head(torch.from_numpy(x.data.numpy()))")),
    "result_dropped": called("cut_gradient", "layer(x)", "classify", ("x = F.relu(layer(x))", "F.relu(layer(x))")),
    "under_no_grad": called(
        "cut_gradient",
        "self.first(x)",
        "classify",
        ("        x = self.drop(", "        with torch.no_grad():\n            x = self.drop("),
    ),
    "encoder_detached": fault(
        "cut_gradient", "encoder(x)", "variational", ("encoder(x).chunk", "encoder(x).detach().chunk")
    ),
    "lowest_layer_read": fault("idle_recurrence", "hidden[0]", "forecast", ("hidden[-1]", "hidden[0]")),
    "heads_by_view": fault(
        "swapped_axes", "x.view", "attend", ("view(len(x), -1, 3, 8).transpose(1, 2)", "view(len(x), 3, x.shape[1], 8)")
    ),
    "pixels_by_view": fault("swapped_axes", "loss =", "segment", (".permute(0, 2, 3, 1).reshape", ".view")),
    "mask_inverted": called("padding", "masked_fill", "attend", ("ids == 0", "ids != 0")),
    "scores_unscaled": called(
        "unscaled_attention",
        "scores = self",
        "attend",
        (" / 8**0.5", ""),
        ("x = self.tokens(ids)", "x = 25 * self.tokens(ids)"),
    ),
}
