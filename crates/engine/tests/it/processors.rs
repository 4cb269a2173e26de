//! Biases, penalties, guides and the likeliest tokens.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use soliton_engine::Guide;
use soliton_graph::{Evaluator, Penalties, sampling};

use crate::*;

on_each_device!(
    a_guide_is_obeyed_and_its_failure_ends_only_its_own_request,
    penalties_reach_across_launches,
    the_likeliest_tokens_follow_the_scalar_evaluator,
    scores_and_their_likeliest_tokens_have_the_same_bits_at_any_chunk_size,
);

/// Allows only the token after the last, for five tokens, and then does as it is told.
struct Counting(u32, fn() -> Result<Option<Vec<u32>>, String>);

impl Guide for Counting {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        if self.0 < 5 { Ok(Some(vec![1 << self.0])) } else { self.1() }
    }

    fn push(&mut self, token: TokenId) -> Result<(), String> {
        self.0 = self.0.max(token.0 + 1);
        Ok(())
    }
}

fn a_guide_is_obeyed_and_its_failure_ends_only_its_own_request<B: Backend>(backend: fn() -> B) {
    let engine = Setup::new(backend, Shape::small()).start(SETTINGS);
    let expected = ask(&engine, (prompt(1, 9), request(1, 20)));
    let guides = [
        (Counting(0, || Ok(None)), None),
        (Counting(0, || Err("too deep".into())), Some("too deep")),
        (Counting(0, || panic!("as it was told")), Some("panicked")),
        (Counting(0, || Ok(Some([vec![0; 9], vec![1 << 12, 1]].concat()))), Some("allows no token")),
    ];
    let hold = engine.hold();
    let bystander = engine.generate(&prompt(1, 9), request(1, 20)).unwrap();
    let streams = guides.map(|(guide, fault)| {
        (engine.generate(&prompt(2, 9), Request { guide: Some(Box::new(guide)), ..request(2, 6) }).unwrap(), fault)
    });
    drop(hold);
    for (mut stream, fault) in streams {
        assert!(stream.by_ref().take(5).map(|item| item.unwrap().token.0).eq(0..5));
        let error = stream.next().unwrap().err().map(|error| error.to_string());
        assert_eq!(error.as_ref().map(|text| fault.is_some_and(|fault| text.contains(fault))), fault.map(|_| true));
    }
    assert_eq!(bystander.map(Result::unwrap).collect::<Vec<_>>(), expected);
}

fn penalties_reach_across_launches<B: Backend>(backend: fn() -> B) {
    let engine = Setup::new(backend, Shape::small()).start(SETTINGS);
    // The bias holds for one token, and then no token can come twice.
    let reply = |top_logprobs| {
        let (penalties, bias) = (Penalties { presence: 100.0, ..Penalties::NONE }, vec![(TokenId(7), 50.0)]);
        let request = Request { sampling: Sampling::GREEDY, penalties, bias, top_logprobs, ..request(0, 100) };
        ask(&engine, (prompt(1, 9), request)).iter().map(|item| item.token.0).collect::<Vec<_>>()
    };
    let tokens = reply(0);
    assert_eq!((tokens[0], tokens.iter().collect::<std::collections::BTreeSet<_>>().len()), (7, 100));
    assert_eq!(reply(1), tokens, "with one step in each launch");
}

fn the_likeliest_tokens_follow_the_scalar_evaluator<B: Backend>(backend: fn() -> B) {
    let (engine, model) = (Setup::new(backend, Shape::small()).start(SETTINGS), Shape::small().model());
    let asked = Request { top_logprobs: 20, bias: vec![(TokenId(7), 3.0)], ..request(1, 6) };
    let reply = together(&engine, [(prompt(2, 5), request(2, 9)), (prompt(1, 9), asked)]).remove(1);
    let mut evaluator = Evaluator::new(&model.graph, &model.weights).unwrap();
    let mut logits = prompt(1, 9).into_iter().fold(Vec::new(), |_, token| evaluator.step(token));
    for Generated { token, logprob, top } in reply {
        let mut exact: Vec<_> = (0..300).map(|token| sampling::logprob(&logits, TokenId(token))).collect();
        assert!(top.iter().all(|entry| (entry.logprob - exact[entry.token.index()]).abs() < 0.08));
        assert!(top.iter().all(|entry| entry.token != token || entry.logprob == logprob));
        exact.sort_by(|a, b| b.total_cmp(a));
        assert!(top.len() == 20 && top.iter().zip(exact).all(|(entry, exact)| (entry.logprob - exact).abs() < 0.08));
        logits = evaluator.step(token);
    }
}

/// The engine's thread does the work, so a loop that asks again is executor enough.
fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// A chunk of 48 is scored as it runs, and a longer one by the head alone, a tile of rows at a time.
fn scores_and_their_likeliest_tokens_have_the_same_bits_at_any_chunk_size<B: Backend>(backend: fn() -> B) {
    let tokens = prompt(1, 300);
    for setup in Setup::all(backend) {
        let [tiled, plain] = [400, 48].map(|chunk| {
            let engine = setup.start(Settings { chunk, ..SETTINGS });
            finish(holding(&engine, &tokens[..11]).score_async(&tokens[11..], 5)).unwrap()
        });
        assert_eq!(tiled, plain);

        let model = setup.shape.model();
        let mut evaluator = Evaluator::new(&model.graph, &model.weights).unwrap();
        let logits: Vec<_> = tokens[..30].iter().map(|&token| evaluator.step(token)).collect();
        for (Generated { top, .. }, logits) in tiled.iter().zip(&logits[10..]) {
            let mut exact: Vec<_> = (0..300).map(|token| sampling::logprob(logits, TokenId(token))).collect();
            assert!(top.iter().all(|entry| (entry.logprob - exact[entry.token.index()]).abs() < 0.08));
            exact.sort_by(|a, b| b.total_cmp(a));
            assert!(top.len() == 5 && top.iter().zip(exact).all(|(entry, exact)| (entry.logprob - exact).abs() < 0.08));
        }
    }
}

#[test]
fn values_out_of_range_are_refused() {
    let requests = [
        Request { top_logprobs: 21, ..request(0, 1) },
        Request { bias: vec![(TokenId(300), 1.0)], ..request(0, 1) },
        Request { bias: vec![(TokenId(1), f32::NAN)], ..request(0, 1) },
        Request { penalties: Penalties { repetition: 0.0, ..Penalties::NONE }, ..request(0, 1) },
    ];
    let engine = engine();
    for request in requests {
        assert!(matches!(engine.generate(&prompt(1, 1), request).err(), Some(Error::Input(_))));
    }
}
