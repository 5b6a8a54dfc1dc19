import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support.capped import needs_a_cap, outcomes, report

from ggjit.errors import FormatError
from ggjit.text import ChatTemplate, Tokenizer

USER = [{"role": "user", "content": "x"}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
BIG = "{% set big = 'a' * 400000 %}{% set wide = '\U0001f600' * 900000 %}"


def forever(body, start="''"):
    loops = "{% for i in range(100000) %}{% for j in range(100000) %}"
    return BIG + f"{{% set ns = namespace(a={start}) %}}{loops}{body}{{% endfor %}}{{% endfor %}}"


def after(count, step, use, start="(1,)"):
    """`use` of `ns.a`, to which `step` was applied `count` times."""
    loop = f"{{% for i in range({count}) %}}{{% set ns.a = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(a={start}) %}}{loop}{{{{ {use} }}}}"


EXPRESSIONS = """\
'a' * 10**10; 10**10 * 'a'; [0] * 10**9; (0,) * 10**9; 9**9**9; 2**256 * 2**256; ('a' | safe) * 10**10
'a' | center(10**10); 'a'.center(10**10); 'a'.ljust(10**10); 'a'.rjust(10**10); 'a'.zfill(10**10)
('a' | safe).center(10**10); ('\\t' * 10000).expandtabs(100000); '\\t'.expandtabs(tabsize=10**9)
'a\\nb' | indent(10**10); ('a\\n' * 10000) | indent(big); ('a\\r' * 10000) | indent(width=100000)
'%10000000000d' % 1; '%.2000000000f' % 1.5; '%*d' % (10**9, 1); '%((a))2000000000s' % {'(a)': 1}
('%(a)s' * 10000) % {'a': big}; '%2000000000d' | format(1); '%2000000000d' is odd; '%2000000000d' is divisibleby(1)
'{:10000000000}'.format(1); '{:{}}'.format(1, 10**10); ('{0}' * 10000).format(big); '{:.2000000000f}'.format(1.5)
'{a:2000000000}'.format_map({'a': 1}); ('{:2000000000}' | safe).format(1); ('a' | attr('ljust'))(10**10)
'a'['ljust'](10**10); ['a'] | map('center', 10**10) | list; big.replace('a', big); big | replace('', big)
big | replace(old='a', new=big); big.join(big); range(100000) | join(big); ([big] * 10000) | join
''.join([big] * 10000); ([namespace(a=big)] * 10000) | join(attribute='a'); [big] * 10000
([{'a,b': big}] * 10000) | join(attribute='a,b'); ([namespace(a=big)] * 10000) | sort(attribute='a')
[1] | batch(10**10, 0) | list; [1] | slice(10**10) | list; wide | list; wide | select | first; range(*wide)
[[[1]]] | tojson(indent=10**9); range(50000) | list | tojson(separators=(big, big)); 5 | round(-10000000000)
1.5 | round(10**10, 'ceil'); strftime_now('%2000000000Y' * 100000); ([[0] * 100] * 10000) | sum(start=[])
big.strip('b' * 400000 + 'a'); big.rfind('ab' + 'a' * 200000); ('f' * 400000) | int(base=16)
range(0, 2**61 * 50000 - 50000, 2**61 - 1) | unique | list; range(10**9); raise_exception([big] * 10000)
big | wordwrap(1, wrapstring=big); lipsum(10**9); big | urlize; big | pprint; big.translate({97: big})
(1).to_bytes(10**10, 'big'); big.encode('punycode'); namespace(items=big.encode) | dictsort; {}.fromkeys(big)
([{'a': wide}] * 1) | sort(attribute='a,' * 9999); ('{0!r:.0}' * 9999).format(big); 'a'.replace(*[big] * 10**6)"""
USES = """\
ns.a; ns.a | string; ns.a | tojson; ns.a ~ ''; ns.a | join; ns.a | trim; '%s' % ns.a; '{!r}'.format(ns.a); {ns.a: 1}
{}[ns.a]; {}.get(ns.a); ns.a in {}; ns.a in {}.keys(); [ns.a] | unique | list; dict([(ns.a, 1)]); ns.a is filter
ns.a == ns.a[:] + (); [ns.a, ns.a] | sort; [1] | map(ns.a) | list; [].index(ns.a); 1 < 2 != ns.a; ns.a is lower
{1: 1}.keys() >= {1: ns.a}.items(); {1: ns.a}.items() - []; {}[ns.a:]; dict([[ns.a, 1] | select]); namespace(a=ns.a)
namespace(items=[ns.a, ns.a[:] + ()].copy) | dictsort; [cycler(ns.a)] | join(attribute='current')"""
BODIES = """\
; x; {{ big }}; {% set ns.a = ns.a ~ ns.a ~ 'a' %}; {% set ns.a = ns.a + ns.a + 'a' %}
{% set ns.a = [ns.a, wide ~ j] %}
{% set ns.a = [ns.a, wide[j:]] %}; {% set ns.a = [ns.a] %}; {% set ns.a = [ns.a] | map('first') %}
{% set ns.a %}{{ ns.a }}{{ ns.a }}a{% endset %}; {% set ns.a = [ns.a, ('ab ' * 100000).split()] %}
{% set ns.a = namespace(a=ns.a) %}; {% set ns.a = [ns.a, range(50000) | list] %}; {% set x = wide.upper() %}
{% set x = 'b' in big %}; {% set x = wide[::-1] %}; {% set x = big | title %}; {% set x = [wide] | string %}
{% set x = messages[0].a %}; {% set x = wide | tojson(true) %}; {% set x = strftime_now('%c') %}; {% set x = j | e %}
{% set x = '{}'.format(j) %}; {% set x = range(9999) | reject | list %}; {% set x = [[1]] | tojson(indent=1) %}
{% set x = messages | map(attribute='a' ~ '.0' * 0) | list %}; {% set x = ('%(a)f' * 999) % {'a': 1e308} %}
{% for k in range(100000) if false %}{% endfor %}; {% set x = 'a'.strip() %}; {% macro m() %}{% endmacro %}"""


def cases(text):
    return text.replace("\n", "; ").split("; ")


HOSTILE = {
    **{case: BIG + "{{ " + case + " }}" for case in cases(EXPRESSIONS)},
    **{f"shared: {use}": after(60, "(ns.a, ns.a)", use) for use in cases(USES)},
    **{f"deep: {use}": after(5000, "(ns.a,)", use) for use in ("{ns.a: 1}", "ns.a", "ns.a | tojson")},
    **{f"loop: {body}": forever(body) for body in cases(BODIES)},
    "squares": after(99, "ns.a * ns.a", "1", "3"),
    "doubled list": after(99, "ns.a + ns.a", "1"),
    "escapes": after(99, "[ns.a] | tojson", "1", "'\"'"),
    "safe copies": BIG + "{% set s = wide | safe %}{% set x %}" + "{{ s }}" * 999 + "{% endset %}",
    "macro": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
    "defaults": "{% macro f(n, a=n and f(n - 1) ~ f(n - 1)) %}{% endmacro %}{{ f(99) }}",
    "recursive loop": "{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}",
    "branching loop": "{% for n in [99] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
    "blocks": "{% block a %}{{ self.a() }}{% endblock %}",
    "folded": "{% autoescape 'a' | center(10000000000) %}{% endautoescape %}",
    "long source": "a" * 10**7,
    "many words": "{{ a }}" * 70000,
    "many names": "".join(f"{{% set a{n} = 1 %}}{{% if a %}}{{% endif %}}" for n in range(3000)),
    "parentheses": "{{ " + "(" * 20000 + "1" + ")" * 20000 + " }}",
    "chain": "{{ a" + " + a" * 20000 + " }}",
    "attributes": "{{ a" + ".a" * 20000 + " }}",
    "ifs": "{% if a %}" * 5000 + "{% endif %}" * 5000,
    "macros": "{% macro f() %}" * 90 + "{{ a }}" * 10000 + "{% endmacro %}" * 90,
    "literal": "{{ 0x" + "f" * 400000 + " }}",
    "unclosed": "{% raw %}" + "{% " * 100000,
    "many branches": "".join(f"{{% set a{n} = 1 %}}" for n in range(900)) + "{%if a%}{%endif%}" * 6000,
    # Each rendering alone would pass.
    "trials": "{{ tools }}{% for i in range(60000) %}{{ '' }}{% endfor %}{{ messages }}",
}


def chat_with(source):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>"]}
    tokenizer = Tokenizer({f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {"tokenizer.chat_template": source})
    assert tokenizer.encode("a")  # raw text needs no template
    tokenizer.encode_chat([*USER, {"role": "assistant", "tool_calls": [CALL]}], tools=TOOLS)


@needs_a_cap
@pytest.mark.slow
@pytest.mark.exhaustive
def test_hostile_templates_are_refused_quickly_and_in_little_memory():
    found = outcomes(__file__)
    assert found.keys() == HOSTILE.keys()
    for name, (kind, message, lines) in found.items():
        assert kind == "FormatError", name
        assert "MemoryError" not in message, name
        assert len(message) < 600, name
        assert lines < 20_000_000, name


@pytest.mark.parametrize("name", ["'a' * 10**10", "9**9**9", "loop: ", "shared: ns.a | tojson", "macro", "trials"])
def test_a_refusal_names_the_remedy(name):
    with pytest.raises(FormatError, match=r"the chat template (makes|takes) .*--chat-template-file"):
        chat_with(HOSTILE[name])


@pytest.mark.parametrize(
    "source",
    [
        "{% import 'os' as os %}",
        "{% extends 'other' %}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ namespace.func(1) }}",
        "{{ (messages | select).gi_frame.f_globals }}",
        "{{ '{0.__class__.__mro__}'.format(1) }}",
        "{{ (messages | map(attribute='__class__.__mro__')) | list }}",
        "{{ (messages | attr('__class__')).mro() }}",
        "{{ messages[0].keys().mapping.copy() }}",
        "{{ self._TemplateReference__context.environment }}",
    ],
)
def test_nothing_outside_is_within_reach(source):
    with pytest.raises(FormatError):
        ChatTemplate(source).render(USER)


ORDINARY = """\
'a' * 3 ~ 2**10 ~ 7 // 2 ~ -1.5; '%5s|%-3d|%.2f' % ('a', 1, 2); '{0:>4}{b!r}{0[0]}'.format('a', b='c'); [1] + [2] * 2
'%s' | format('a'); ('<' | safe) + '<'; ('{}' | safe).format('<'); '<' | e ~ '<'; 'a' | center(5); '7'.zfill(3)
'a\\nb' | indent(2, true); 'a b'.title().split(' ', 1); ', '.join(['a', 'b']); 'abc'[::-1]; 'abc' | reverse; 1 < 2 < 3
messages | map(attribute='role') | join('-'); messages | selectattr('role', 'eq', 'user') | list; 'a' in 'ab'
[3, 1] | sort(reverse=true); {'b': 1, 'a': 2} | dictsort; [1, 1] | unique | list; [[1], [2]] | sum(start=[])
range(5) | batch(2, 0) | list; range(5) | slice(2) | list; dict([('a', 1)], b=2); dict(messages[0], **{'c': 1})
range(*[1, 3]) | list; 1 in [1, 2] | select('odd'); messages[0].items() | list; messages[0].get('a', 1); nothing ~ 1
'12' | int + 1.25 | round(1); cycler(1, 2).next(); [2, 5] | max; 6 is divisibleby 3; 1 is in [1]; nothing | list
messages | sort(attribute='role,content') | first; 'a-b' | replace('-', '+'); (1, 2) != (1, 2); nothing is eq 1
none | selectattr('a') | list; [namespace(a=2), namespace(a=1)] | sort(attribute='a') | map(attribute='a') | list
'{:{}}'.format(1, 4); '%*d' % (4, 1); '{a}'.format_map({'a': 1}); 'ab' | replace(new='c', old='a'); '-'.join('ab')"""


@pytest.mark.parametrize(
    "source",
    [
        *("{{ " + case + " }}" for case in cases(ORDINARY)),
        "{% macro f(a, b=a ~ 1) %}{{ caller(b) }}{{ kwargs }}{% endmacro %}{% call(x) f(1) %}{{ x }}{% endcall %}",
        "{% for a, b in [(1, [(2, [])])] if a recursive %}{{ loop.cycle(a) }}{{ loop(b) }}{% else %}-{% endfor %}",
        "{% filter upper %}a{% endfilter %}{% set x | trim %} b {% endset %}{% with y = x %}{{ y }}{% endwith %}",
    ],
)
def test_what_is_allowed_renders_as_in_plain_jinja(source):
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=USER)
    assert ChatTemplate(source).render(USER) == expected


def test_the_limits_grow_with_the_chat():
    """The prompt is built by copying, each turn searches those after it, and all of it is far past the base limits."""
    source = (
        "{% set ns = namespace(out=tools | tojson(indent=2)) %}{% for m in messages %}"
        "{% for later in messages[loop.index:] if later.role == 'tool' %}!{% endfor %}"
        "{% set ns.out = ns.out + m.role + (m.content | trim) %}{% endfor %}{{ ns.out }}"
    )
    messages, tools = [{"role": "user", "content": "é" * 3000}] * 500, TOOLS * 2000
    expected = json.dumps(tools, indent=2) + ("user" + "é" * 3000) * 500
    assert ChatTemplate(source).render(messages, tools=tools) == expected


def test_threads_have_their_own_budgets():
    template = ChatTemplate("{% for i in range(60000) %}{{ '' }}{% endfor %}{{ messages[0].content }}")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(template.render, [USER] * 4)) == ["x"] * 4


if __name__ == "__main__":
    report(HOSTILE, chat_with)
