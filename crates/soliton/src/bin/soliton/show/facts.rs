//! What a model is, whatever its quantisation.

use serde_json::{Value, json};
use soliton_models::{Checkpoint, Dialect, EncoderPreview, Infill, Summary, Task};

pub struct Facts {
    pub object: Value,
    pub lines: Vec<(&'static str, String)>,
}

impl Facts {
    /// `checkpoint` has no MTP layer yet.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let (graph, tokenizer) = (&checkpoint.graph, checkpoint.tokenizer().ok());
        let dialect =
            checkpoint.chat_template().ok().zip(tokenizer).map(|(template, text)| Dialect::new(template, text));
        let abilities = [
            ("completion", tokenizer.is_some()),
            ("chat", dialect.is_some()),
            ("reasoning", dialect.is_some_and(|dialect| dialect.thinks())),
            ("infill", tokenizer.is_some_and(|tokenizer| Infill::new(tokenizer, graph.vocab()).is_some())),
        ];
        let abilities = Vec::from_iter(abilities.into_iter().filter_map(|(name, has)| has.then_some(name)));
        let parameters = Summary::parameters(graph);
        let routing = graph.expert_stacks().next().map(|(_, routing)| routing);
        let mut lines = vec![("family", checkpoint.family.into()), ("parameters", Summary::rounded(parameters))];
        lines.extend(
            routing.map(|it| ("experts", format!("{} a layer, of which a token takes {}", it.experts, it.chosen))),
        );
        lines.push(("context", format!("{} tokens", checkpoint.max_context)));
        lines.push(("vocabulary", format!("{} tokens", graph.vocab())));
        lines.extend((!abilities.is_empty()).then(|| ("abilities", abilities.join(", "))));
        let object = json!({
            "family": checkpoint.family,
            "parameters": parameters,
            "experts": routing.map(|routing| json!({"count": routing.experts, "chosen": routing.chosen})),
            "context": checkpoint.max_context,
            "vocabulary": graph.vocab(),
            "abilities": abilities,
        });
        Self { object, lines }
    }

    pub fn of_encoder(EncoderPreview { graph, task, max_context }: &EncoderPreview) -> Self {
        let parameters = Summary::parameters(graph);
        let (ability, dimensions) = match task {
            Task::Embed { .. } => ("embedding", Some(graph.width(graph.logits()))),
            Task::Rerank { .. } => ("reranking", None),
        };
        let mut lines =
            vec![("parameters", Summary::rounded(parameters)), ("context", format!("{max_context} tokens"))];
        lines.extend(dimensions.map(|count| ("dimensions", count.to_string())));
        lines.push(("abilities", ability.into()));
        let object = json!({
            "parameters": parameters,
            "context": max_context,
            "dimensions": dimensions,
            "abilities": [ability],
        });
        Self { object, lines }
    }
}
